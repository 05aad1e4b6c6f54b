-- Returns '<phase> <life> <head>' for each stream. With 'follow', tells each producer of its follower.
local follow = ARGV[ARGUMENTS + 1] == 'follow'
local reply = {}
for n = 1, #KEYS, 2 do
  local ok, s = pcall(load, KEYS[n])
  if not ok then
    if not follow then
      error(s)
    end
    s = {phase = 'unknown', life = '', head = EMPTY} -- one unreadable stream must not blind the rest
  elseif follow and s.phase == 'running' then
    tell_owner(s, 'running')
  end
  reply[#reply + 1] = s.phase .. ' ' .. s.life .. ' ' .. s.head
end
return reply
