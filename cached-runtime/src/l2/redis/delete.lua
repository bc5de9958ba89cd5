-- Deletes the keys that this library wrote. The last ARGV[1] of them are markers.
-- Then publishes ARGV[3] on ARGV[2]. With no shebang and no SET, it also runs at maxmemory.
local MAGIC = '\245tlc'
local entries, doomed = #KEYS - ARGV[1], {}

for i = 1, entries do
  local head = redis.pcall('GETRANGE', KEYS[i], '0', '3')
  if head == MAGIC then
    doomed[#doomed + 1] = KEYS[i]
  elseif type(head) == 'table' and not string.find(head.err, '^WRONGTYPE') then
    return head
  end
end
-- Markers are small, so one call can fetch them all.
if entries < #KEYS then
  for i, marker in ipairs(redis.call('MGET', unpack(KEYS, entries + 1))) do
    if marker and string.sub(marker, 1, 4) == MAGIC then doomed[#doomed + 1] = KEYS[entries + i] end
  end
end
-- With nothing to delete, an absent key is deleted: without a write, a replica would report success.
for i = #KEYS, 1, -1 do
  if #doomed > 0 then break end
  if redis.call('EXISTS', KEYS[i]) == 0 then doomed[1] = KEYS[i] end
end

if #doomed > 0 then redis.call('DEL', unpack(doomed)) end
if ARGV[2] then redis.call('PUBLISH', ARGV[2], ARGV[3]) end
return 1
