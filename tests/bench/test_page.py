"""A run of some sections rewrites only their part of docs/performance.md."""

import shutil
import tempfile
import unittest
from pathlib import Path

from driver import main, page
from driver.report import Section, Target


class PageTest(unittest.TestCase):
    def setUp(self) -> None:
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.path = Path(shutil.copy(main.PAGE, directory.name))

    def write(self, names: list[str], machine: str) -> None:
        sections = {name: Section(machine, [Target(machine, "ratio", 2, 1)]) for name in names}
        page.write(sections, [["processor", machine]], self.path)

    def block(self, name: str) -> str:
        return page.block(self.path.read_text(encoding="utf-8"), name)[1].strip()

    def machines(self) -> list[list[str]]:
        runs = self.block("machine").split("\n\n")
        return [[value for _, value in page.rows_of(run)] for run in runs]

    def test_each_section_keeps_its_own_targets_and_machine(self) -> None:
        others = [name for name in main.SECTIONS if name != "scaling"]
        self.write(list(main.SECTIONS), "old")
        self.write(["scaling"], "large")
        self.assertEqual(self.machines(), [["scaling", "large"], [", ".join(others), "old"]])
        self.write(others, "small")
        self.assertEqual(self.machines(), [[", ".join(others), "small"], ["scaling", "large"]])

        expected = {name: "small" for name in others} | {"scaling": "large"}
        self.assertEqual({name: self.block(name) for name in expected}, expected)
        targets = [(row[0], row[1]) for row in page.rows_of(self.block("targets"))]
        self.assertCountEqual(targets, expected.items())


if __name__ == "__main__":
    unittest.main()
