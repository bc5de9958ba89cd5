SELECT CONCAT('`', REPLACE(table_name, '`', '``'), '`'), table_name, table_schema, 0,
  CASE table_type WHEN 'VIEW' THEN 'it is a view; name the tables that hold its rows' WHEN 'SEQUENCE' THEN 'it is a sequence' END,
  create_time
FROM information_schema.tables WHERE table_schema = DATABASE() ORDER BY 1
