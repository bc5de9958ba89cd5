SELECT '"' || replace(t.name, '"', '""') || '"', c.name, c.type, CASE WHEN hidden THEN '1' END
FROM (SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0 LIMIT -1) t, pragma_table_xinfo(t.name) c
ORDER BY t.name, cid
