-- Reading a view's query takes locks, and a migration must not lose a deadlock to that.
SET LOCAL lock_timeout = 200;
SELECT format('%I.%I', nspname, relname), CASE relkind WHEN 'v' THEN pg_get_viewdef(c.oid) END,
  CASE WHEN relrowsecurity THEN 1 END,
  CASE WHEN NOT pg_has_role(relowner, 'USAGE')
    OR EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e') THEN 1 END
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE nspname = ANY ({schemas}) AND relkind IN ('r', 'p', 'v')
