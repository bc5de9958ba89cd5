SELECT COUNT(*), SUM(CRC32(CONCAT_WS(' ', table_name, create_time, engine)))
FROM information_schema.tables WHERE table_schema = DATABASE();
SELECT COUNT(*), SUM(CRC32(CONCAT_WS(' ', table_name, column_name, column_type, collation_name, ordinal_position)))
FROM information_schema.columns WHERE table_schema = DATABASE();
SELECT COUNT(*), SUM(CRC32(CONCAT_WS(' ', trigger_name, event_object_table, created)))
FROM information_schema.triggers WHERE trigger_schema = DATABASE();
SELECT COUNT(*), SUM(CRC32(CONCAT_WS(' ', constraint_name, table_name, delete_rule, update_rule)))
FROM information_schema.referential_constraints WHERE constraint_schema = DATABASE();
SELECT COUNT(*), SUM(CRC32(view_definition)) FROM information_schema.views WHERE table_schema = DATABASE();
SELECT COUNT(*), SUM(CRC32(routine_name)) FROM information_schema.routines WHERE routine_schema = DATABASE()
