-- Answers for each stream, as its purpose asks:
--   'look'       '<phase> <life> <head> <0 if nobody subscribes> <unwatched_timeout> <message>'
--   'follow'     the same, and tells the producer of the follower
--   'info'       the fields of a StreamInfo, with tabs between
--   'watchers'   '<subscribers> <when another reader last came>'
probe_for_replica()

return each_stream(1, function(sentinel, log, purpose)
  local s, subscribers = load(sentinel), ''
  if purpose == 'info' then
    return table.concat({s.phase, s.head, s.started, s.ended, s.producer, s.error, s.message}, '\t')
  elseif purpose == 'watchers' then
    return redis.call(PUBLISH, log, NOTHING) .. ' ' .. s.watched
  elseif purpose == 'follow' and s.phase == 'running' then
    tell_owner(s, 'running')
    note_reader(sentinel, s)
    if MAY_BE_REPLICA and redis.pcall('PUBSUB', 'NUMSUB', log)[2] == 0 then -- a user may not be allowed
      subscribers = '0'
    end
  end
  return table.concat({s.phase, s.life, s.head, subscribers, s.watch, s.message}, ' ')
end)
