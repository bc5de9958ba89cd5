-- Runs one operation for each key. ARGV holds four values for each: its letter, the prefix
-- that it expects, its value and its TTL in milliseconds.
-- A reply is 1 (done), 0 (absent), the key's first bytes, {marker, age} or {error}.
local MAGIC, HEAD_END, LEASE_AT = '\245tlc', 40, 20
local call = redis.call

-- One MGET serves all the replacements: each call from a script costs more than its work.
local replaced, values = {}, {}
for i, key in ipairs(KEYS) do
  if ARGV[4 * i - 3] == 'r' then replaced[#replaced + 1] = key end
end
if #replaced > 1 then
  for i, value in ipairs(call('MGET', unpack(replaced))) do values[replaced[i]] = value end
end

local function peek(key)
  local value = values[key]
  if value then
    values[key] = nil
    return string.sub(value, 1, HEAD_END + 1)
  end
  local head = redis.pcall('GETRANGE', key, 0, HEAD_END)
  if type(head) == 'table' then
    if string.find(head.err, 'WRONGTYPE') then return '' end
    error(head)
  end
  if head == '' and call('EXISTS', key) == 0 then return 0 end
  return head
end

local function extend(key, ttl)
  if call('PTTL', key) < tonumber(ttl) then call('PEXPIRE', key, ttl) end
end

-- A full Redis refuses writes but not deletes. Left as it is, the key would keep others waiting.
local function write_or_delete(command, key, ...)
  local reply = redis.pcall(command, key, ...)
  if type(reply) == 'table' and reply.err then
    if string.find(reply.err, 'OOM') then call('DEL', key) end
    error(reply)
  end
end

local function mark(key, value, ttl)
  local time = call('TIME')
  local now = time[1] * 1000000 + time[2]
  local head = peek(key)
  if head == 0 then
    call('SET', key, value .. string.format('%.0f', now), 'PX', ttl)
    return {value, 0}
  end
  local born = string.sub(head, 1, 4) == MAGIC and tonumber(string.sub(head, #value + 1))
  if not born then return head end
  extend(key, ttl)
  return {string.sub(head, 1, #value), math.max(now - born, 0)}
end

local function operate(key, letter, expect, value, ttl)
  if letter == 'c' then
    return call('SET', key, value, 'NX', 'PX', ttl) and 1 or peek(key)
  elseif letter == 'm' then
    return mark(key, value, ttl)
  end
  local head = peek(key)
  if letter == 'h' or head == 0 or string.sub(head, 1, #expect) ~= expect then return head end
  if letter == 'r' then
    write_or_delete('SET', key, value, 'PX', ttl)
  else
    write_or_delete('SETRANGE', key, LEASE_AT, value)
    extend(key, ttl)
  end
  return 1
end

-- The leading number keeps the client from taking a stored word for a pub/sub message.
local replies = {#KEYS}
for i, key in ipairs(KEYS) do
  local at = 4 * i
  local ok, reply = pcall(operate, key, ARGV[at - 3], ARGV[at - 2], ARGV[at - 1], ARGV[at])
  replies[i + 1] = ok and reply or {type(reply) == 'table' and reply.err or reply}
end
return replies
