CREATE TABLE s (a INT, b INT, k TEXT CHECK (k IN ('x', 'y')), PRIMARY KEY (a, b));
CREATE TABLE t (a INT, b INT, n INT, FOREIGN KEY (a, b) REFERENCES s(a, b));
INSERT INTO s VALUES (1, 1, 'x'), (1, 2, 'y'), (2, 1, 'x'), (3, 4, 'y');
INSERT INTO t VALUES (1, 1, 5), (1, 2, 7), (2, 1, 9), (2, 1, 4), (3, 4, 6);
