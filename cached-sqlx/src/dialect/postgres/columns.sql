-- A virtual column is `NULL` in a trigger. Renaming an enum's label changes rows, so the version has the labels.
SELECT format('%I.%I', nspname, relname), attname,
  CASE
    WHEN attgenerated = 'v' THEN 'virtual'
    WHEN base.typtype = 'e' THEN 'enum'
    WHEN base.typcategory = 'A' THEN format_type(base.oid, NULL)
    ELSE base.typname::text
  END,
  CASE WHEN attgenerated <> '' THEN 1 END,
  concat(attnum, ' ', a.xmin, ' ', (SELECT string_agg(enumlabel, ',' ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid IN (base.oid, base.typelem))),
  CASE
    WHEN EXISTS (SELECT FROM pg_collation WHERE oid = attcollation AND NOT collisdeterministic) THEN 'unknown'
    WHEN base.typname = 'citext' THEN 'loose'
  END
FROM pg_attribute a
JOIN pg_class c ON c.oid = attrelid
JOIN pg_namespace n ON n.oid = relnamespace
JOIN pg_type t ON t.oid = atttypid
JOIN pg_type base ON base.oid = CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.oid END
WHERE nspname = ANY ({schemas}) AND relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition AND attnum > 0
ORDER BY attrelid, attnum
