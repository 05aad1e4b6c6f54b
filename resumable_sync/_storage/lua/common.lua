-- Put in front of every script. Each script is safe to run twice.
--
-- KEYS come in pairs: a stream's sentinel, then its log, whose name is also the stream's channel.
--
-- The sentinel is a hash, whose fields docs/internals.md describes.
-- The log is a Redis stream of batches. An id is <end in characters>-<end in UTF-16 units>.

local VERSION, EMPTY, NOTHING = '1', '0-0', '- 0 0 - ' -- the last is a message that readers ignore
local PUBLISH = ARGV[1] -- SPUBLISH on a cluster
local LEASE, RETENTION, SENTINEL_TTL = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local MAY_BE_REPLICA = ARGV[5] == 'probe'
local ARGUMENTS = 5 -- a script's own come after these

local clock
local function now()
  if not clock then
    local time = redis.call('TIME')
    clock = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return clock
end

local digits = {} -- formatting is slow, and the streams of one script ask for the same few numbers
local function whole(number)
  digits[number] = digits[number] or string.format('%.0f', number)
  return digits[number]
end

-- A server that has just started from a snapshot has old deadlines, which live producers are about to renew.
local function ran_out_before_restart(deadline)
  local info = redis.pcall('INFO', 'server') -- which a user may not be allowed
  local uptime = type(info) == 'string' and tonumber(string.match(info, 'uptime_in_seconds:(%d+)'))
  return uptime and uptime < 3 and deadline < now() - uptime * 1000
end

-- These hold only while the field `of` names the current life: release 0.1 claims without clearing them.
local DETAILS = {'started', 'ended', 'producer', 'error', 'message', 'on_end', 'sealed', 'watch', 'watched', 'kept'}

local UNKNOWN = {phase = 'unknown', life = '', replaced = '0', head = EMPTY}
for _, name in ipairs(DETAILS) do
  UNKNOWN[name] = ''
end

-- `phase` is the state as the world sees it, with the deadline taken into account.
local function load(sentinel)
  local f = redis.call('HMGET', sentinel, 'v', 'state', 'life', 'replaced', 'owner', 'inbox', 'head',
    'deadline', 'stopper', 'of', unpack(DETAILS))
  if not f[1] then
    return UNKNOWN
  elseif f[1] ~= VERSION then
    error({err = 'FORMAT the stream is stored in format ' .. f[1] .. ', which this release cannot read'})
  end
  local s = {state = f[2], phase = f[2] or 'unknown', life = f[3] or '', replaced = f[4] or '0', owner = f[5],
    inbox = f[6], head = f[7] or EMPTY, stopper = f[9]}
  for n, name in ipairs(DETAILS) do
    s[name] = f[10] == f[3] and f[10 + n] or ''
  end
  s.owned = s.state == 'running' or s.state == 'stopping'
  if (s.owned or s.state == 'pending') and tonumber(f[8]) < now()
      and not (s.state == 'running' and ran_out_before_restart(tonumber(f[8]))) then
    s.phase, s.ended = s.state == 'stopping' and 'cancelled' or 'lost', f[8]
  end
  return s
end

-- Sets a state that holds for `span` ms (0 for an ending), any further fields, and the TTLs.
local function enter(sentinel, log, state, span, ...)
  redis.call('HSET', sentinel, 'state', state, 'deadline', span > 0 and whole(now() + span) or '0',
    'ended', span > 0 and '' or whole(now()), ...)
  redis.call('PEXPIRE', sentinel, whole(span + SENTINEL_TTL))
  if log then
    redis.call('PEXPIRE', log, whole(span + RETENTION))
  end
end

-- What a script has published, as lines of '<audience> <message> <inbox>' with tabs between. The caller passes
-- them on in its own process, and publishes those that name an inbox: some hosts did not let this script.
local published = {}
local on_replica = 0

local function ending_message(life, head, phase)
  local length = string.match(head, '^%d+')
  return life .. ' ' .. length .. ' ' .. length .. ' ! ' .. phase
end

local function tell_readers(log, s, phase)
  local message = ending_message(s.life, s.head, phase)
  published[#published + 1] = 'readers\t' .. message .. '\t'
  redis.call(PUBLISH, log, message)
end

local function tell_owner(s, phase)
  if s.owned then
    local message = s.owner .. ' 0 0 ? ' .. phase
    local refused = type(redis.pcall('PUBLISH', s.inbox, message)) == 'table'
    if refused or phase ~= 'running' then
      published[#published + 1] = 'owner\t' .. message .. '\t' .. (refused and s.inbox or '')
    end
  end
end

-- Tells a producer with `unwatched_timeout` of a reader that may hold no subscription.
local function note_reader(sentinel, s)
  if s.watch ~= '' and s.phase == 'running' then
    redis.pcall('HSET', sentinel, 'watched', whole(now()))
  end
end

-- A demoted primary goes on answering reads. This write changes nothing, and a replica refuses it.
local function probe_for_replica()
  if MAY_BE_REPLICA then
    local result = redis.pcall('DEL', KEYS[1] .. ':absent')
    on_replica = type(result) == 'table' and string.find(result.err, 'READONLY') and 1 or 0
  end
end

-- Every script ends with this.
local function reply(values)
  values[#values + 1] = on_replica
  values[#values + 1] = table.concat(published, '\n')
  return values
end

-- For a script that many streams share: calls `step` with each one's keys and its `width` arguments.
-- Keys that are not as we left them are one stream's trouble, answered '!<reason>'. The rest is the server's.
local function each_stream(width, step)
  local answers = {}
  for n = 1, #KEYS / 2 do
    local last = ARGUMENTS + width * n
    local ok, answer = pcall(step, KEYS[2 * n - 1], KEYS[2 * n], unpack(ARGV, last - width + 1, last))
    if not ok then
      local reason = type(answer) == 'table' and answer.err or tostring(answer)
      if not (reason:find('WRONGTYPE') or reason:find('FORMAT') or reason:find('equal or smaller')) then
        return redis.error_reply(reason)
      end
      answer = '!' .. reason
    end
    answers[n] = answer
  end
  return reply(answers)
end

-- Erases a stream, and leaves a marker in its place. The marker tells readers that this was no eviction, and
-- remembers that the id has had text. With an owner, it also keeps a queued task from bringing the stream back.
local function erase(sentinel, log, replaced, owner)
  local ttl = math.max(redis.call('PTTL', sentinel), LEASE)
  redis.call('DEL', sentinel, log)
  redis.call('HSET', sentinel, 'v', VERSION, 'state', 'deleted', 'replaced', replaced, 'owner', owner)
  redis.call('PEXPIRE', sentinel, whole(ttl))
end
