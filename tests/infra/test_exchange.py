import numpy as np
import pyarrow as pa

from jori.infra.exchange import gather, route, scatter


def test_each_receiver_gets_exactly_its_rows_in_order(folder):
    rng = np.random.default_rng(0)
    tables = [pa.table({"to": rng.integers(0, 4, rows), "text": rng.random(rows).astype(str)}) for rows in (50, 1, 9)]
    tables.append(tables[0].slice(0, 0))
    inboxes = route([scatter(folder, table, table["to"].to_numpy(), 5) for table in tables])
    rows = pa.concat_tables(tables).to_pylist()
    assert [gather(inbox).to_pylist() for inbox in inboxes] == [[r for r in rows if r["to"] == n] for n in range(5)]
    assert gather(inboxes[4]).schema == tables[0].schema
