-- Put in front of every script. Each script is safe to run twice.
--
-- KEYS come in pairs: a stream's sentinel, then its log, whose name is also the stream's channel.
--
-- The sentinel is a hash:
--   v         the format's version
--   state     pending, running, stopping, done, failed, cancelled, lost or deleted
--   life      names this text; each claim brings a new one
--   replaced  1 once an earlier life may have shown text
--   owner     the one producer that may store; inbox is the channel of its process
--   head      the log's last id
--   deadline  when a pending, running or stopping state runs out, in ms on Redis's clock
--   stopper   names the call that cancelled it
-- The log is a Redis stream of batches. An id is <end in characters>-<end in UTF-16 units>.

local VERSION, EMPTY = '1', '0-0'
local PUBLISH = ARGV[1] -- SPUBLISH on a cluster
local LEASE, RETENTION, SENTINEL_TTL = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local ARGUMENTS = 4 -- a script's own come after these

local clock
local function now()
  if not clock then
    local time = redis.call('TIME')
    clock = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return clock
end

local function whole(number)
  return string.format('%.0f', number)
end

local function length_of(head)
  return string.match(head, '^%d+')
end

-- `phase` is the state as the world sees it, with the deadline taken into account.
local function load(sentinel)
  local f = redis.call('HMGET', sentinel,
    'v', 'state', 'life', 'replaced', 'owner', 'inbox', 'head', 'deadline', 'stopper')
  if not f[1] then
    return {phase = 'unknown', life = '', replaced = '0', head = EMPTY}
  elseif f[1] ~= VERSION then
    error('the stream is stored in format ' .. f[1] .. ', which this release cannot read')
  end
  local s = {state = f[2], phase = f[2], life = f[3] or '', replaced = f[4] or '0', owner = f[5],
    inbox = f[6], head = f[7] or EMPTY, stopper = f[9]}
  s.owned = s.state == 'running' or s.state == 'stopping'
  if (s.owned or s.state == 'pending') and tonumber(f[8]) < now() then
    s.phase = s.state == 'stopping' and 'cancelled' or 'lost'
  end
  return s
end

-- Sets a state that holds for `span` ms (0 for an ending), and both TTLs.
local function enter(sentinel, log, state, span)
  redis.call('HSET', sentinel, 'state', state, 'deadline', span > 0 and whole(now() + span) or '0')
  redis.call('PEXPIRE', sentinel, whole(span + SENTINEL_TTL))
  redis.call('PEXPIRE', log, whole(span + RETENTION))
end

-- What a script has published. It returns them too, so that the caller's process need not wait to hear.
local said = {}

local function tell_readers(log, s, phase)
  local length = length_of(s.head)
  said[#said + 1] = s.life .. ' ' .. length .. ' ' .. length .. ' ! ' .. phase
  return redis.call(PUBLISH, log, said[#said])
end

local function tell_owner(s, phase)
  if s.owned then
    said[#said + 1] = s.owner .. ' 0 0 ? ' .. phase
    redis.call('PUBLISH', s.inbox, said[#said])
  end
end

-- Erases a stream, and leaves a marker in its place. The marker tells readers that this was no eviction, and
-- remembers that the id has had text. With an owner, it also keeps a queued task from bringing the stream back.
local function erase(sentinel, log, replaced, owner)
  local ttl = math.max(redis.call('PTTL', sentinel), LEASE)
  redis.call('DEL', sentinel, log)
  redis.call('HSET', sentinel, 'v', VERSION, 'state', 'deleted', 'replaced', replaced, 'owner', owner)
  redis.call('PEXPIRE', sentinel, whole(ttl))
end
