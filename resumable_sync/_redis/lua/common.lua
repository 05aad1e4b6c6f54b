-- This file is put in front of every script. Each script is safe to run twice.
--
-- KEYS come in pairs: a stream's sentinel, then its log, whose name is also the stream's channel.
--
-- The sentinel is a hash, whose fields docs/internals.md describes. Its field `life` holds the text id.
-- The log is a Redis stream of batches. An entry's id is <end in characters>-<end in UTF-16 units>.
-- The head is the id of the last entry. The owner is the token of the one producer that may write.

local VERSION, EMPTY, NOTHING = '1', '0-0', '- 0 0 - ' -- NOTHING is a message that readers ignore
local PUBLISH = ARGV[1] -- SPUBLISH on a cluster
local LEASE, RETENTION, SENTINEL_TTL = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local MAY_BE_REPLICA = ARGV[5] == 'probe'
local MARKER_TTL = 4 * LEASE -- long enough for a live producer to find a cancel's or a delete's marker
local POLLED_FOR = 2000 -- for this many ms after a poll, the producer sends its text sooner
local ARGUMENTS = 5 -- each script's own arguments come after these five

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
  local info = redis.pcall('INFO', 'server') -- the Redis user may lack permission for INFO
  local uptime = type(info) == 'string' and tonumber(string.match(info, 'uptime_in_seconds:(%d+)'))
  return uptime and uptime < 3 and deadline < now() - uptime * 1000
end

-- These are valid only while the field `of` equals the text id: release 0.1 claims without clearing them.
local DETAILS = {'started', 'ended', 'producer', 'error', 'message', 'on_end', 'sealed', 'show_at', 'stalled',
  'watch', 'watched', 'kept', 'queued', 'polled'}
local FIELDS = {'v', 'state', 'life', 'replaced', 'owner', 'inbox', 'head', 'deadline', 'stopper', 'of', 'no_release',
  'tries', unpack(DETAILS)}

local UNKNOWN = {phase = 'unknown', life = '', replaced = '0', head = EMPTY}
for _, name in ipairs(DETAILS) do
  UNKNOWN[name] = ''
end

-- Reads the sentinel. `state` is as stored, and `phase` is what callers see once deadlines are applied.
local function load(sentinel)
  local f = redis.call('HMGET', sentinel, unpack(FIELDS))
  if not f[1] then
    return UNKNOWN
  elseif f[1] ~= VERSION then
    error({err = 'FORMAT the stream is stored in format ' .. f[1] .. ', which this release cannot read'})
  end
  local s = {state = f[2], phase = f[2] or 'unknown', life = f[3] or '', replaced = f[4] or '0', owner = f[5],
    inbox = f[6], head = f[7] or EMPTY, stopper = f[9], no_release = f[11], tries = f[12]}
  for n, name in ipairs(DETAILS) do
    s[name] = f[10] == f[3] and f[12 + n] or ''
  end
  s.owned = s.state == 'running' or s.state == 'stopping'
  if s.sealed == 'lost' or not s.owned then -- release 0.2 seals `lost`, which a cancel must be able to change
    s.sealed = ''
  end
  s.expired = (s.owned or s.state == 'pending') and tonumber(f[8]) < now()
    and not (s.state == 'running' and ran_out_before_restart(tonumber(f[8])))
  local save_overdue = s.owned and s.on_end == 'saving' and tonumber(s.show_at) <= now()
  if s.expired or save_overdue then
    s.phase = s.on_end == 'saving' and s.sealed ~= '' and s.sealed or s.state == 'stopping' and 'cancelled' or 'lost'
    s.ended = save_overdue and s.show_at or f[8]
  end
  return s
end

-- Release 0.2 stores '1' for an `on_end`, and never what came of the call.
local function tracks_saving(s)
  return s.on_end ~= '' and s.on_end ~= '1'
end

-- Whether the stream has an `on_end` that has not returned for this ending.
local function unsaved(s, ending)
  return tracks_saving(s) and s.on_end ~= 'saved:' .. ending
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

-- What a script has published, as tab-separated lines of '<audience> <message> <inbox>'. The caller delivers
-- them in its own process. A line names an inbox only if PUBLISH was refused; the caller then publishes it.
local published = {}
local on_replica = 0

local function ending_message(s, phase)
  local length = string.match(s.head, '^%d+')
  return s.life .. ' ' .. (unsaved(s, phase) and '-1' or length) .. ' ' .. length .. ' ! ' .. phase
end

local function tell_readers(log, s, phase)
  local message = ending_message(s, phase)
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

-- Tries a harmless write. Returns the error code, such as READONLY, or '' if Redis accepts the write.
local function refusal_of_writes(sentinel)
  local ttl = redis.call('PTTL', sentinel)
  local result = redis.pcall('PEXPIRE', sentinel, whole(ttl >= 0 and ttl or MARKER_TTL))
  return type(result) == 'table' and string.match(result.err, '%u%u%u+') or ''
end

-- A demoted primary still answers reads, so only a write shows that it has become a replica.
local function probe_for_replica()
  if MAY_BE_REPLICA and refusal_of_writes(KEYS[1]) == 'READONLY' then
    on_replica = 1
  end
end

-- `load` for readers. While Redis refuses all writes, a live producer cannot renew, so it is not called lost.
local OUTAGES = {READONLY = true, MISCONF = true, NOREPLICAS = true}
local function look(sentinel)
  local s = load(sentinel)
  if s.expired and s.owned and s.phase == 'lost' and OUTAGES[refusal_of_writes(sentinel)] then
    s.phase, s.ended, s.expired, s.stalled = 'running', '', false, s.life .. ':' .. s.head
  end
  return s
end

-- Every script ends with this.
local function reply(values)
  values[#values + 1] = on_replica
  values[#values + 1] = table.concat(published, '\n')
  return values
end

-- For a script that many streams share: calls `step` with each one's keys and its `width` arguments.
-- An error about one stream's keys becomes that stream's answer, '!<reason>'. Any other fails the script.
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
-- remembers that the id has had text. With an owner, it also keeps a queued task from reviving the stream.
local function erase(sentinel, log, replaced, owner)
  local ttl = math.max(redis.call('PTTL', sentinel), MARKER_TTL)
  redis.call('DEL', sentinel, log)
  redis.call('HSET', sentinel, 'v', VERSION, 'state', 'deleted', 'replaced', replaced, 'owner', owner)
  redis.call('PEXPIRE', sentinel, whole(ttl))
end
