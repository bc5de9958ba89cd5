SELECT CONCAT('`', REPLACE(event_object_table, '`', '``'), '`'), trigger_name, action_statement, created,
  IF(CAST(definer AS BINARY) <> CAST(CURRENT_USER() AS BINARY), 1, NULL)
FROM information_schema.triggers WHERE trigger_schema = DATABASE() AND trigger_name LIKE 'cached%';
SELECT routine_schema, routine_name, '', '', IF(CAST(definer AS BINARY) <> CAST(CURRENT_USER() AS BINARY), 1, NULL)
FROM information_schema.routines WHERE routine_schema = DATABASE() AND routine_name LIKE 'cached%';
SELECT table_schema, table_name FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name LIKE 'cached%'
