-- For each part of each unique key: the table, the key, the column, its collation, the constant that takes
-- the place of `NULL`, whether it identifies the row, and what keeps a trigger from searching by it.
WITH tables (owner, has_rowid) AS MATERIALIZED (
  SELECT name, NOT wr FROM pragma_table_list WHERE schema = 'main' AND type = 'table' AND name NOT GLOB 'sqlite_*'
), part (owner, key, name, collation, is_partial, identifies_row) AS MATERIALIZED (
  SELECT owner, l.name, i.name, i.coll, l.partial, l.origin = 'pk' AND NOT has_rowid
  FROM tables, pragma_index_list(owner) l, pragma_index_xinfo(l.name) i WHERE l."unique" AND i.key
  UNION ALL SELECT owner, '', '_rowid_', 'BINARY', 0, 1 FROM tables WHERE has_rowid
), searchable (owner, name) AS MATERIALIZED (
  SELECT owner, i.name FROM tables, pragma_index_list(owner) l, pragma_index_info(l.name) i WHERE NOT l.partial AND i.seqno = 0
)
SELECT '"' || replace(owner, '"', '""') || '"', key, part.name, collation,
  CASE WHEN "notnull" AND dflt_value GLOB '[-''0-9]*' THEN dflt_value END,
  CASE WHEN identifies_row THEN '1' END,
  CASE
    WHEN part.name IS NULL OR hidden THEN 'is on an expression or a generated column'
    WHEN is_partial AND key NOT IN (SELECT key FROM part JOIN searchable USING (owner, name)) THEN 'is partial, with no full index beside it'
  END
FROM part LEFT JOIN pragma_table_xinfo(owner) c ON c.name = part.name ORDER BY 1, 2, 3
