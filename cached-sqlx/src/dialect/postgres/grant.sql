-- The owner of a partitioned table needs this to add a partition.
FOR role IN SELECT relowner::regrole::text FROM pg_class WHERE oid = {table}::regclass AND relkind = 'p' LOOP
  EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', {function}, role);
END LOOP;
