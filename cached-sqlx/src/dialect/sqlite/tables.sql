-- Nothing shows which table a migration has touched, so any one changes every table's identity.
SELECT '"' || replace(name, '"', '""') || '"', name, 'main', '0',
  CASE WHEN type <> 'table' THEN 'it is a view or a virtual table; name the tables that hold its rows' END,
  (SELECT CAST(schema_version AS TEXT) FROM pragma_schema_version)
FROM pragma_table_list WHERE schema = 'main' AND name NOT GLOB 'sqlite_*' ORDER BY 1
