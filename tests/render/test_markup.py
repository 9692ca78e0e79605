from met.render.markup import percent, section, table, tag


def test_a_string_is_text_in_content_and_in_attributes_but_a_tag_is_not():
    made = tag("b", "<i>&\x1b", tag("u"), title='"><i>')
    assert made == '<b title="&quot;&gt;&lt;i&gt;">&lt;i&gt;&amp;\\x1b<u></u></b>'


def test_a_section_with_nothing_to_show_is_left_out():
    assert section("Rows", table(["a"], []), None) == ""
    assert "<td>1</td>" in section("Rows", table(["a"], [[1]]))


def test_a_length_stays_inside_its_box():
    lengths = [percent(*each) for each in ((1, 3), (-1, 3), (4, 3), (1, 0))]
    assert lengths == ["33.33%", "0%", "100%", "0%"]
