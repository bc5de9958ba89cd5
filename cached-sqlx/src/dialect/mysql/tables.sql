SELECT CONCAT('`', REPLACE(table_name, '`', '``'), '`'), table_name, table_schema, 0,
  IF(table_type = 'VIEW', 'it is a view; name the tables that hold its rows', NULL),
  create_time
FROM information_schema.tables WHERE table_schema = DATABASE() ORDER BY 1
