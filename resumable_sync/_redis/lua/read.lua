-- Returns {phase, text id, replaced, head, whether the log exists, the first batch's id, message, kept,
-- unsaved, whether a recovery has yet to add to the text that it found, batches...}.
-- The first batch is the one that holds `offset`; for a UTF-16 offset beyond the end, the last one.
local sentinel, log = KEYS[1], KEYS[2]
local offset, unit, is_a_poll = tonumber(ARGV[ARGUMENTS + 1]), ARGV[ARGUMENTS + 2], ARGV[ARGUMENTS + 3] ~= ''
local PAGE_CHARACTERS, PAGE_BATCHES, PAGE_BYTES = 131072, 1024, 160000 -- these cap a stalled reader's memory

local function ends_of(id)
  local characters, units = string.match(id, '(%d+)-(%d+)')
  return tonumber(characters), tonumber(units)
end

-- Returns a character offset in the batch that holds the UTF-16 offset `units`.
-- A character is one or two units, so advancing by half of the remaining units never overshoots.
local function characters_before(units, head)
  local length, total_units = ends_of(head)
  if units >= total_units then
    return math.max(length - 1, 0)
  end
  local at = math.max(units - (total_units - length) - 1, 0)
  while true do
    local entry = redis.call('XRANGE', log, whole(at + 1), '+', 'COUNT', 1)[1]
    if not entry then
      return at
    end
    local end_characters, end_units = ends_of(entry[1])
    if end_units > units then
      return at
    end
    at = end_characters + math.floor((units - end_units) / 2)
  end
end

local function note_poll(s)
  local age = now() - (tonumber(s.polled) or 0)
  if age > POLLED_FOR / 2 and type(redis.pcall('HSET', sentinel, 'polled', whole(now()))) == 'number'
      and age > POLLED_FOR then
    tell_owner(s, 'running')
  end
end

local function is_replaying(s)
  return s.phase == 'running' and string.match(s.kept, '^%x+:(%S+)') == s.head and (s.tries or ''):find(',recovery$')
end

probe_for_replica()
local s = look(sentinel)
local page = {s.phase, s.life, s.replaced, s.head, 0, EMPTY, s.message, s.kept, unsaved(s, s.phase) and 1 or 0,
  is_replaying(s) and 1 or 0}
note_reader(sentinel, s)
if is_a_poll and s.phase == 'running' then
  note_poll(s)
end
if s.head ~= EMPTY and redis.call('EXISTS', log) == 1 then
  page[5] = 1
  if unit == 'utf16' then
    offset = characters_before(offset, s.head)
  end
  local entries = redis.call('XRANGE', log, whole(offset + 1), whole(offset + PAGE_CHARACTERS),
    'COUNT', PAGE_BATCHES)
  local size = 0
  for n, entry in ipairs(entries) do
    size = size + #entry[2][2] + 16
    if size > PAGE_BYTES and n > 1 then
      break
    end
    page[6], page[10 + n] = entries[1][1], entry[2][2]
  end
end
return reply(page)
