SELECT CONCAT('`', REPLACE(table_name, '`', '``'), '`'), column_name, column_type,
  IF(generation_expression <> '', 1, NULL)
FROM information_schema.columns WHERE table_schema = DATABASE() ORDER BY table_name, ordinal_position
