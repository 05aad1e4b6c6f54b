-- Answers '<phase> <life> <head>' for each stream. With 'follow', tells its producer of the follower.
probe_for_replica()

return each_stream(1, function(sentinel, _, purpose)
  local s = load(sentinel)
  if purpose == 'follow' and s.phase == 'running' then
    tell_owner(s, 'running')
  end
  return s.phase .. ' ' .. s.life .. ' ' .. s.head
end)
