-- Only the table's text shows a collation, so one that is not built in counts for all its text columns.
SELECT '"' || replace(t.name, '"', '""') || '"', c.name, c.type, CASE WHEN hidden THEN '1' END, NULL,
  CASE WHEN (c.type LIKE '%char%' OR c.type LIKE '%text%' OR c.type LIKE '%clob%')
    AND replace(replace(replace(lower(sql), 'collate nocase', ''), 'collate binary', ''), 'collate rtrim', '') LIKE '%collate%'
  THEN 'unknown' END
FROM (SELECT name, sql FROM sqlite_master WHERE type = 'table' AND rootpage > 0 LIMIT -1) t, pragma_table_xinfo(t.name) c
ORDER BY t.name, cid
