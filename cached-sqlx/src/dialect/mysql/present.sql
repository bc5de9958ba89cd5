SELECT {epoch}, id + 1, made FROM (SELECT 1) AS one
LEFT JOIN (SELECT id, made FROM cached_changes ORDER BY id DESC LIMIT 1) AS newest ON TRUE;
SELECT previous + 1, id FROM (SELECT id, COALESCE(LAG(id) OVER (ORDER BY id), 0) AS previous FROM cached_changes) AS ids
WHERE id - previous > @@global.auto_increment_increment ORDER BY id
