import numpy as np
import pytest

from trajcal import InputError
from trajcal.people.census import read_census

pytestmark = pytest.mark.quick
BLOCK_IDS = ["007", "012", "100", "200"]


@pytest.mark.parametrize(
    "text",
    [
        "zone,population\n007,11583\n012,624\n100,0\n",
        "Einwohner;Fläche km2;Bezirk\r\n11.583;3,5;7\r\n624;1,2;12\r\n0;2;100\r\n12.207;6,7;Summe\r\n",
        'id,name,count\n007,North,"11,583"\n012,South,624\n100,Lake,0\n200,Base,n/a\n999,Elsewhere,5\n',
        "zone\tpop_density\tresidents\n007\t3\t11 583\n012\t4\t624\n100\t5\t0\n",
        "zone;population\n007 North;11583\n012 - South 2;624\n100 Lake;0\n",
        "zone;population\nNorth (007);11583\nSouth (012);624\nLake (100);0\n",
        "geo_id,population\n0500000US007,11583\n0500000US012,624\n0500000US100,0\n",
    ],
)
def test_census_parsing_is_independent_of_locale_and_layout(write, text):
    np.testing.assert_array_equal(read_census(write("census.csv", text), BLOCK_IDS).residents, [11_583, 624, 0, np.nan])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("zone,population\nA,5\nB,6\n", "look like '007'"),
        ("zone,population\n007,5\n007,6\n", "Line 3 .* a second time"),
        ("zone,population\n007,5\n012,-6\n", "Line 3 .* '-6'"),
        ("zone,population\n007,5\n012,many\n", "Line 3 .* 'many'"),
        ("zone,population\n007,\n012,0\n", "no residents"),
        ("zone,pop_2011,pop_2022\n007,5,6\n012,7,8\n", "'pop_2011', 'pop_2022'"),
    ],
)
def test_invalid_or_ambiguous_census_raises_input_error(write, text, message):
    with pytest.raises(InputError, match=message):
        read_census(write("census.csv", text), BLOCK_IDS)


def test_explicit_residents_column_ignores_case(write):
    census = read_census(
        write("census.csv", "zone,pop_2011,pop_2022\n007,5,6\n012,7,8\nall,12,14\n"), BLOCK_IDS, "POP_2022"
    )
    assert census.residents[:2].tolist() == [6, 8] and census.unmatched_row_count == 1


@pytest.mark.parametrize(
    ("values", "expected"), [(("11.583", "4.616"), [11_583, 4_616]), (("0.583", "4.616"), [0.583, 4.616])]
)
def test_dots_group_thousands_only_if_every_value_allows_it(write, values, expected):
    census = read_census(write("census.csv", "zone;population\n007;{}\n012;{}\n".format(*values)), BLOCK_IDS)
    assert census.residents[:2].tolist() == expected


def test_second_header_row_names_a_column_in_another_encoding(write):
    path = write("census.csv", "Köln\n;;Datum;Datum\n;;31.12.2022;31.12.2023\n007;Süd;5;6\n012;Ost;7;8\n", "cp1252")
    assert read_census(path, BLOCK_IDS, "31.12.2023", "cp1252").residents[:2].tolist() == [6, 8]
    with pytest.raises(InputError, match=r"31\.12\.2022"):
        read_census(path, BLOCK_IDS, encoding="cp1252")
