SELECT home || ' ' || extract(epoch FROM born), pg_current_snapshot(), pruned
FROM (SELECT) AS one LEFT JOIN (SELECT * FROM {state} WHERE home = {home} LIMIT 1) AS state ON true
