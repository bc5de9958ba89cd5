-- One row, with a random name for this database.
CREATE TABLE identity (name TEXT NOT NULL);

CREATE TABLE brands (id INTEGER PRIMARY KEY, name TEXT NOT NULL);

CREATE TABLE categories (id INTEGER PRIMARY KEY, name TEXT NOT NULL);

CREATE TABLE products (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    slug TEXT NOT NULL UNIQUE CHECK (slug <> ''),
    name TEXT NOT NULL CHECK (name <> ''),
    price_cents INTEGER NOT NULL,
    brand_id INTEGER NOT NULL REFERENCES brands,
    category_id INTEGER NOT NULL REFERENCES categories,
    description TEXT NOT NULL
);
CREATE INDEX products_by_category ON products (category_id, id);

-- WITHOUT ROWID keeps one product's rows side by side, so each table costs it one seek.
CREATE TABLE variants (
    product_id INTEGER NOT NULL REFERENCES products ON DELETE CASCADE,
    position INTEGER NOT NULL,
    sku TEXT NOT NULL,
    colour TEXT NOT NULL,
    stock INTEGER NOT NULL,
    PRIMARY KEY (product_id, position)
) WITHOUT ROWID;

CREATE TABLE specifications (
    product_id INTEGER NOT NULL REFERENCES products ON DELETE CASCADE,
    position INTEGER NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (product_id, position)
) WITHOUT ROWID;

CREATE TABLE images (
    product_id INTEGER NOT NULL REFERENCES products ON DELETE CASCADE,
    position INTEGER NOT NULL,
    path TEXT NOT NULL,
    caption TEXT NOT NULL,
    PRIMARY KEY (product_id, position)
) WITHOUT ROWID;
