-- A foreign key always has an index.
SELECT CONCAT('`', REPLACE(table_name, '`', '``'), '`'), index_name, column_name, IF(non_unique, NULL, 1)
FROM information_schema.statistics WHERE table_schema = DATABASE() AND index_type IN ('BTREE', 'HASH')
ORDER BY 1, index_name <> 'PRIMARY', index_name, seq_in_index
