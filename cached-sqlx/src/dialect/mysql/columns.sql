SELECT CONCAT('`', REPLACE(table_name, '`', '``'), '`'), column_name, column_type,
  IF(generation_expression <> '', 1, NULL), collation_name,
  CASE
    WHEN collation_name IS NULL THEN NULL
    WHEN collation_name REGEXP '^(utf8(mb[34])?|latin1|ascii)_(general|unicode|unicode_520|swedish|0900|uca1400)?_?(nopad_)?(a[is]_)?(c[is]|bin)$' THEN 'loose'
    ELSE 'unknown'
  END
FROM information_schema.columns WHERE table_schema = DATABASE() ORDER BY table_name, ordinal_position
