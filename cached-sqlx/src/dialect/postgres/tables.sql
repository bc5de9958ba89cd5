-- `pg_partition_tree` would take locks.
WITH RECURSIVE tree (root, member) AS (
  SELECT oid, oid FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition
  UNION SELECT root, inhrelid FROM tree JOIN pg_inherits ON inhparent = member
), family AS (
  SELECT root, bool_or(relkind = 'f') AS has_foreign, count(*) AS size,
    string_agg(concat(member, '/', relfilenode), ' ' ORDER BY member) AS files
  FROM tree JOIN pg_class ON oid = member GROUP BY root
)
SELECT format('%I.%I', nspname, c.relname), c.relname, nspname,
  CASE WHEN pg_table_is_visible(c.oid) THEN array_position(current_schemas(false), nspname) END,
  CASE
    WHEN c.relkind = 'm' THEN 'it is a materialized view, which can have no triggers'
    WHEN c.relkind = 'v' THEN 'it is a view; name the tables that hold its rows'
    WHEN has_foreign THEN 'it has rows in a foreign table'
    WHEN c.relkind = 'r' AND size > 1 THEN 'it has children by inheritance; name the tables that hold its rows'
  END,
  files,
  format('%I.%I', (SELECT nspname FROM pg_namespace WHERE oid = top.relnamespace), top.relname)
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN tree ON member = c.oid AND (c.relispartition OR root = c.oid)
JOIN pg_class top ON top.oid = root
JOIN family USING (root)
WHERE nspname = ANY ({schemas}) AND nspname NOT IN ('pg_catalog', 'information_schema') AND c.relpersistence <> 't'
ORDER BY 1
