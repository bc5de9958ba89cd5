-- Deletes, in order, the keys that this library wrote. Then publishes ARGV[2] on ARGV[1].
-- With no shebang and no SET, it also runs when Redis is at maxmemory.
local MAGIC = '\245tlc'
local wrote = false
for _, key in ipairs(KEYS) do
  local head = redis.pcall('GETRANGE', key, 0, 3)
  if type(head) == 'table' and not string.find(head.err, 'WRONGTYPE') then return head end
  -- An absent key is deleted once too: without a write, a replica would report success.
  if head == MAGIC or (not wrote and head == '' and redis.call('EXISTS', key) == 0) then
    redis.call('DEL', key)
    wrote = true
  end
end
if ARGV[1] then redis.call('PUBLISH', ARGV[1], ARGV[2]) end
return 1
