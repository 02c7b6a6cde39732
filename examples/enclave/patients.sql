-- Made-up records.
CREATE TABLE patients (id TEXT, ward TEXT, age INTEGER, days INTEGER);
INSERT INTO patients VALUES
  ('p1', 'north', 34, 2), ('p2', 'north', 51, 5), ('p3', 'north', 67, 9),
  ('p4', 'north', 29, 1), ('p5', 'north', 74, 12), ('p6', 'south', 45, 3);
