-- `TRUNCATE` fires no trigger, but gives the table a new id. Ids only rise, so their sum changes with
-- that of any partition. InnoDB lists names as its files have them, as in `my@002dapp`. MariaDB can
-- convert to that form, and MySQL has the plain one as the tablespace's name.
SELECT name, SUM(table_id) FROM (
  SELECT table_id,
  /*M! SUBSTRING_INDEX(name, '#', 1) AS path FROM information_schema.innodb_sys_tables */
  /*!80000 SUBSTRING_INDEX(REPLACE(IF(name LIKE '%@%',
    (SELECT s.name FROM information_schema.innodb_tablespaces s WHERE s.space = t.space), name), '#P#', '#p#'), '#p#', 1) AS path
  FROM information_schema.innodb_tables t */
) AS files
JOIN (SELECT table_name AS name FROM information_schema.tables WHERE table_schema = DATABASE()) AS own
ON CAST(path AS BINARY) = CONCAT(CAST(/*M! CONVERT( */ DATABASE() /*M! USING filename) */ AS BINARY), '/',
  CAST(/*M! CONVERT( */ name /*M! USING filename) */ AS BINARY))
GROUP BY CAST(name AS BINARY), name ORDER BY 1
