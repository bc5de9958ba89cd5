WITH RECURSIVE clones (root, id, is_enabled, version) AS (
  SELECT oid, oid, tgenabled = 'A', xmin::text FROM pg_trigger WHERE tgname LIKE 'cached%' AND tgparentid = 0
  UNION SELECT root, oid, tgenabled = 'A', t.xmin::text FROM clones JOIN pg_trigger t ON tgparentid = id
), triggers AS (
  SELECT root, bool_and(is_enabled) AS is_enabled, string_agg(version, ' ' ORDER BY id) AS version FROM clones GROUP BY root
), functions AS (
  SELECT p.oid, nspname, proname, prosrc, p.xmin::text AS version,
    CASE WHEN has_function_privilege('public', p.oid, 'execute') THEN 'open to all' END AS warning
  FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace WHERE proname LIKE 'cached%'
)
SELECT format('%I.%I', n.nspname, relname), tgname::text, CASE WHEN is_enabled THEN concat(prosrc, warning) END,
  concat(triggers.version, ' ', functions.version)
FROM triggers
JOIN pg_trigger t ON t.oid = root
JOIN functions ON functions.oid = tgfoid
JOIN pg_class c ON c.oid = tgrelid
JOIN pg_namespace n ON n.oid = relnamespace
WHERE n.nspname = ANY ({schemas})
UNION ALL
SELECT nspname::text, proname::text, warning, '' FROM functions WHERE nspname = ANY ({schemas})
UNION ALL
SELECT nspname::text, relname::text, '', '' FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind = 'r' AND relname LIKE 'cached%' AND nspname = ANY ({schemas})
