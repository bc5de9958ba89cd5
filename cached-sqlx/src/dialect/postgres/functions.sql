-- The immutable functions, with a 1, and the user's others. A user can declare one immutable that reads
-- a table, so that counts only for compiled ones, which extensions have.
SELECT name, CASE WHEN bool_and(is_immutable) THEN 1 END FROM (
  SELECT lower(proname) AS name, p.oid >= 16384 AS is_users,
    provolatile = 'i' AND (p.oid < 16384 OR (lanname IN ('c', 'internal') AND prokind <> 'a') OR d.objid IS NOT NULL) AS is_immutable
  FROM pg_proc p
  JOIN pg_language l ON l.oid = prolang
  LEFT JOIN pg_depend d ON classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'e'
) AS functions
GROUP BY name HAVING bool_and(is_immutable) OR bool_or(is_users AND NOT is_immutable)
UNION ALL
SELECT oprname, NULL FROM pg_operator o JOIN pg_proc p ON p.oid = oprcode
WHERE p.oid >= 16384 AND provolatile <> 'i'
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_operator'::regclass AND objid = o.oid AND deptype = 'e')
