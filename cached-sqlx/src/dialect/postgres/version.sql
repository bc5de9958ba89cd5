-- Any change to a row of the catalog gives it a new `xmin`. Users' objects have ids from 16384.
SELECT count(*), sum(xmin::text::bigint), pg_postmaster_start_time() FROM (
  SELECT xmin FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't'
  UNION ALL SELECT xmin FROM pg_proc WHERE oid >= 16384
  UNION ALL SELECT xmin FROM pg_rewrite WHERE oid >= 16384
  UNION ALL SELECT xmin FROM pg_trigger WHERE tgname LIKE 'cached%'
  UNION ALL SELECT xmin FROM pg_attribute WHERE attrelid IN (SELECT tgrelid FROM pg_trigger WHERE tgname LIKE 'cached%')
  UNION ALL SELECT xmin FROM pg_inherits
  UNION ALL SELECT xmin FROM pg_enum
  UNION ALL SELECT xmin FROM pg_namespace
) AS catalog
