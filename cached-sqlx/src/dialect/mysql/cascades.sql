-- The parent is `NULL` if it is in another database.
SELECT k.constraint_name, CONCAT('`', REPLACE(k.table_name, '`', '``'), '`'),
  IF(k.referenced_table_schema = DATABASE(), CONCAT('`', REPLACE(k.referenced_table_name, '`', '``'), '`'), NULL),
  column_name, referenced_column_name,
  IF(delete_rule IN ('RESTRICT', 'NO ACTION'), NULL, 1), IF(update_rule IN ('RESTRICT', 'NO ACTION'), NULL, 1)
FROM information_schema.referential_constraints r
JOIN information_schema.key_column_usage k ON k.constraint_name = r.constraint_name AND k.table_name = r.table_name
WHERE r.constraint_schema = DATABASE() AND k.table_schema = DATABASE() AND k.referenced_table_name IS NOT NULL
  AND (delete_rule NOT IN ('RESTRICT', 'NO ACTION') OR update_rule NOT IN ('RESTRICT', 'NO ACTION'))
ORDER BY 2, 1, ordinal_position
