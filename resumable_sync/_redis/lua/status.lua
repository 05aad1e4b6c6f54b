-- Gives one answer for each stream. Its argument, `purpose`, chooses which:
--   'look'       '<phase> <text id> <head> <0 if nobody subscribes> <unwatched_timeout> <1 if unsaved>
--                <1 if Redis is refusing the producer's writes> <for how long it has been lost> <message>'
--   'follow'     the same, and tells the producer of the follower
--   a span       for a stream that should exist: the phase, or 'unreachable' until it is unknown that long
--   'info'       the fields of a StreamInfo, with tabs between
probe_for_replica()

local function may_be_put_back(sentinel, span)
  local since = redis.call('HMGET', sentinel, 'missed')[1]
  if not since and type(redis.pcall('HSET', sentinel, 'missed', whole(now()))) == 'number' then
    redis.call('PEXPIRE', sentinel, whole(MARKER_TTL))
  end
  return not since or now() < since + span
end

return each_stream(1, function(sentinel, log, purpose)
  local s, subscribers = look(sentinel), ''
  if tonumber(purpose) then
    if s.phase == 'deleted' and redis.call('HMGET', sentinel, 'had_ended')[1] then
      return 'unknown'
    end
    return s.phase == 'unknown' and may_be_put_back(sentinel, tonumber(purpose)) and 'unreachable' or s.phase
  elseif purpose == 'info' then
    local producer_gone = s.phase ~= 'pending' and (not s.owned or s.expired)
    local saved = tracks_saving(s) and producer_gone and (unsaved(s, s.phase) and '0' or '1') or ''
    return table.concat({s.phase, s.head, s.started, s.ended, s.producer, s.error, s.message, saved}, '\t')
  elseif purpose == 'follow' and s.phase == 'running' then
    tell_owner(s, 'running')
    note_reader(sentinel, s)
    if MAY_BE_REPLICA and redis.pcall('PUBSUB', 'NUMSUB', log)[2] == 0 then -- PUBSUB may not be permitted
      subscribers = '0'
    end
  end
  local not_saved = unsaved(s, s.phase) and '1' or ''
  local stalled = s.phase == 'running' and s.stalled == s.life .. ':' .. s.head and '1' or ''
  local lost_for = s.phase ~= 'lost' and '' or s.state == 'pending' and 'inf' or whole(now() - (tonumber(s.ended) or 0))
  return table.concat({s.phase, s.life, s.head, subscribers, s.watch, not_saved, stalled, lost_for, s.message}, ' ')
end)
