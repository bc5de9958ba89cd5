SELECT CONCAT('`', REPLACE(table_name, '`', '``'), '`'), COALESCE(view_definition, '')
FROM information_schema.views WHERE table_schema = DATABASE()
