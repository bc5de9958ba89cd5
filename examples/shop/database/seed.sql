-- Makes up a catalogue. The one parameter is the number of products.
INSERT INTO identity VALUES (lower(hex(randomblob(4))));

WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 50)
INSERT INTO brands SELECT id, 'Brand ' || id FROM n;

WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 20)
INSERT INTO categories SELECT id, 'Category ' || id FROM n;

WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < ?)
INSERT INTO products
SELECT id, 'product-' || id, 'Product ' || id, 499 + id * 37 % 200 * 100,
    1 + (id - 1) % 50, 1 + (id - 1) % 20,
    'Model ' || id || ' is made for daily use, from parts that can be replaced one by one. '
    || 'Its body is pressed from a single sheet, so there is no seam to leak or to trap dirt. '
    || 'The handle stays cool, suits either hand, and folds flat for a drawer or a rucksack. '
    || 'Every batch is checked for weight, finish and fit before it leaves the workshop. '
    || 'Wash it in warm water with a soft cloth; scouring pads will dull the surface. '
    || 'The box holds the product, a spare seal, a cotton bag and a short printed guide. '
    || 'All packaging is plain card, which can go out with household paper. '
    || 'Orders placed before noon are sent on the same working day, with tracking. '
    || 'If it does not suit you, return it within thirty days for a full refund. '
    || 'Spare parts stay on sale for ten years after a model has been withdrawn.'
FROM n;

WITH colours(position, colour) AS (VALUES (1, 'black'), (2, 'white'), (3, 'red'), (4, 'green'))
INSERT INTO variants
SELECT id, position, format('SKU-%07d-%d', id, position), colour, id * position % 90
FROM products CROSS JOIN colours;

WITH kinds(position, kind, unit) AS (
    VALUES (1, 'Width', 'mm'), (2, 'Height', 'mm'), (3, 'Depth', 'mm'), (4, 'Weight', 'g'),
        (5, 'Capacity', 'ml'), (6, 'Packed weight', 'g'), (7, 'Warranty', 'days')
)
INSERT INTO specifications
SELECT id, position, kind, (100 + id * position % 900) || ' ' || unit
FROM products CROSS JOIN kinds;

WITH sides(position, side) AS (VALUES (1, 'front'), (2, 'back'), (3, 'side'), (4, 'top'))
INSERT INTO images
SELECT id, position, '/images/' || lower(hex(randomblob(16))) || '.webp',
    name || ', seen from the ' || side
FROM products CROSS JOIN sides;
