-- Runs the operation that ARGV[1] names on each key. The rest of ARGV is their arguments, in turn.
-- A reply is 1 (done), 0 (absent), the key's value or first bytes, {marker, age} or {error}.
-- Numbers go to Redis as strings, since formatting one costs as much as a command.
local MAGIC, HEAD_LEN, HEAD_END, LEASE_AT, ITEM_LEN = '\245tlc', 41, '40', '20', 24
local call, try, sub, KEYS, ARGV = redis.call, redis.pcall, string.sub, KEYS, ARGV

local function peek(key)
  local head = try('GETRANGE', key, '0', HEAD_END)
  if type(head) == 'table' then
    if string.find(head.err, '^WRONGTYPE') then return '' end
    error(head.err)
  end
  if head == '' and call('EXISTS', key) == 0 then return 0 end
  return head
end

local function extend(key, ttl)
  if call('PTTL', key) < tonumber(ttl) then call('PEXPIRE', key, ttl) end
end

local function refusal(reply)
  return type(reply) == 'table' and reply.err and {reply.err}
end

-- A full server refuses writes, each in its own words, but not deletes. Left as it is, the key would
-- keep others waiting.
local function written(key, reply)
  local refused = refusal(reply)
  if refused then try('DEL', key) end
  return refused or 1
end

-- A full Redis refuses it even for a key that exists, and is worth reading.
local function create(key, i)
  local reply = try('SET', key, ARGV[2 * i], 'NX', 'PX', ARGV[2 * i + 1])
  if reply and reply.ok then return 1 end
  local head = peek(key)
  return head == 0 and refusal(reply) or head
end

-- Some services refuse TIME in a script. There a marker's TTL is its clock: in place of its time of
-- birth it holds the negative of all the life that it has been given, in milliseconds.
local function mark(key, i)
  local value, ttl, time = ARGV[2 * i], ARGV[2 * i + 1], try('TIME')
  local now = time[1] and time[1] * 1000000 + time[2]
  local head = peek(key)
  if head == 0 then
    return refusal(try('SET', key, value .. string.format('%.0f', now or -ttl), 'PX', ttl)) or {value, 0}
  end
  local born, marker = sub(head, 1, 4) == MAGIC and tonumber(sub(head, #value + 1)), sub(head, 1, #value)
  if not born then return head end
  if born > 0 then
    extend(key, ttl)
    return {marker, math.max((now or 0) - born, 0)}
  end
  local left = call('PTTL', key)
  local age = math.max(-born - left - 1, 0)
  if left < tonumber(ttl) then try('SET', key, marker .. string.format('%.0f', -age - ttl), 'PX', ttl) end
  return {marker, age * 1000}
end

-- What the key holds instead, unless it starts with `expect`.
local function mismatch(held, expect)
  if held == 0 then return 0 end
  return sub(held, 1, #expect) ~= expect and sub(held, 1, HEAD_LEN)
end

local function get_if_changed(key, i)
  local other = mismatch(peek(key), ARGV[i + 1])
  return not other and 1 or call('MGET', key)[1] or other
end

local function patch(key, i)
  local other = mismatch(peek(key), ARGV[3 * i - 1])
  if other then return other end
  local reply = written(key, try('SETRANGE', key, LEASE_AT, ARGV[3 * i]))
  if reply == 1 then extend(key, ARGV[3 * i + 1]) end
  return reply
end

local function set_item(key, i)
  local held, expect, kept = call('MGET', key)[1] or peek(key), ARGV[3 * i - 1], {MAGIC, ARGV[3 * i]}
  if held == 0 then held = MAGIC end
  local other = mismatch(held, MAGIC)
  if other then return other end
  for at = #MAGIC + 1, #held, ITEM_LEN do
    if sub(held, at, at + #expect - 1) ~= expect then kept[#kept + 1] = sub(held, at, at + ITEM_LEN - 1) end
  end
  return refusal(try('SET', key, table.concat(kept), 'PX', ARGV[3 * i + 1])) or 1
end

-- One MGET serves all the keys: each call from a script costs more than its work.
local fetches = ARGV[1] == 'get_or_create' or ARGV[1] == 'replace' and #KEYS > 1
local fetched = fetches and call('MGET', unpack(KEYS)) or {}
local replaced = {}

local function get_or_create(key, i)
  return fetched[i] or create(key, i)
end

local function replace(key, i)
  local other = mismatch(not replaced[key] and fetched[i] or peek(key), ARGV[3 * i - 1])
  if other then return other end
  replaced[key] = true
  return written(key, try('SET', key, ARGV[3 * i], 'PX', ARGV[3 * i + 1]))
end

local operate = ({
  get_if_changed = get_if_changed, create = create, get_or_create = get_or_create, mark = mark, patch = patch,
  replace = replace, set_item = set_item,
})[ARGV[1]]
-- The leading number keeps the client from taking a stored word for a pub/sub message.
local replies = {#KEYS}
for i = 1, #KEYS do replies[i + 1] = operate(KEYS[i], i) end
return replies
