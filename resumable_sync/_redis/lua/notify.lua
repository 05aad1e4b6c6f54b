-- Publishes a notice that another script could not: some hosts restrict a script to the slot of its keys.
-- The key is the inbox's channel.
redis.call('PUBLISH', KEYS[1], ARGV[ARGUMENTS + 1])
return reply({})
