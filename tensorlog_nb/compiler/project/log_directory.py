"""The directory of a project's logs. Its manifest is accurate whenever a capture ends."""

from collections.abc import Collection, Mapping, Sequence
from copy import replace
from pathlib import Path

from ...core.metadata import LinkRecord
from ...core.view import View
from ...errors import UsageError, WriteError
from ...formats.manifest import FILE_NAME, Manifest, ManifestEntry, get_log_path, read_manifest
from ...formats.trail import get_trail_path, remove_trail
from ...io.loading import open_view
from ...io.saving import save_view
from ...storage.atomic_output import open_atomic_output, reserve_temporary_path
from ...text_formatting import format_list
from ..cache import compute_file_digest
from ..process.linker import UNCAPTURED_TITLE, UNLINKED_TITLE
from .database import CompileCommand


class LogDirectory:
    """It is not modified until a module has compiled, so a capture that fails leaves it intact."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = read_manifest(path)
        self.existing_entries = {
            name: entry
            for name, entry in self._manifest.entries.items()
            if get_log_path(path, name).exists()
        }
        self.existing_settings = self._manifest.settings if self.existing_entries else {}
        self._is_manifest_written = False

    def plan_compiles(
        self,
        compiles: Sequence[CompileCommand],
        selected_names: Collection[str],
        settings: dict[str, str],
        *,
        resume: bool,
    ) -> list[CompileCommand]:
        """Return the selected compiles and those with a log here, which must be of the same run."""
        if self.existing_entries and not resume:
            raise self._make_exists_error(next(iter(self.existing_entries)))
        self._check_settings(settings)
        new_names = self._map_module_names(compiles)
        for name in sorted({*selected_names, *new_names.values()} - self.existing_entries.keys()):
            if get_log_path(self.path, name).exists():
                raise self._make_exists_error(name)
        self.path.mkdir(parents=True, exist_ok=True)
        if any(old_name != new_name for old_name, new_name in new_names.items()):
            self._rename_logs(new_names, settings)
        existing_entries = self.existing_entries
        planned_compiles = [
            c for c in compiles if c.name in selected_names or c.name in existing_entries
        ]
        unconfirmed_entries = {
            name: replace(entry, is_current=False) for name, entry in existing_entries.items()
        }
        self._manifest = Manifest(
            settings, [compile.name for compile in planned_compiles], unconfirmed_entries
        )
        return planned_compiles

    def record_entry(self, entry: ManifestEntry) -> None:
        """Record a module that failed, or whose existing log is still valid."""
        self._manifest.entries[entry.module] = entry
        if self._is_manifest_written:
            with open_atomic_output(self.path / FILE_NAME, append=True) as file:
                file.write(entry.to_line())

    def commit_log(self, entry: ManifestEntry, draft: Path) -> None:
        """Move a module's new log from `draft` into the directory, replacing any older one."""
        if not self._is_manifest_written:
            self.write_manifest()
        _remove_log(log_path := get_log_path(self.path, entry.module))
        self.record_entry(entry)
        _move_log(draft, log_path)

    def store_link(self, name: str, link: LinkRecord | None, warnings: Mapping[str, str]) -> None:
        """Replace the link record and the link warnings in the log of the module `name`."""
        view = open_view(get_log_path(self.path, name))
        (module,), old_warnings = view.metadata.modules, view.metadata.warnings
        titles = UNCAPTURED_TITLE, UNLINKED_TITLE
        warnings = {**{k: v for k, v in old_warnings.items() if k not in titles}, **warnings}
        if (module.details.link, old_warnings) == (link, warnings):
            return
        module = replace(module, details=replace(module.details, link=link))
        view = view.with_metadata(modules=[module], warnings=warnings)
        with reserve_temporary_path(self.path / FILE_NAME) as drafts:
            draft = get_log_path(drafts, name)
            self.commit_log(self._copy_log(self._manifest.entries[name], view, draft), draft)

    def write_manifest(self) -> None:
        with open_atomic_output(self.path / FILE_NAME) as file:
            file.writelines(self._manifest.to_lines())
        self._is_manifest_written = True

    def _make_exists_error(self, module: str) -> WriteError:
        advice = "Pass another directory as out"
        if module in self.existing_entries:
            advice += ", or continue this capture with resume=True or --resume"
        path = get_log_path(self.path, module)
        return WriteError(f"{path} already exists, and was not modified.", f"{advice}.")

    def _check_settings(self, settings: Mapping[str, str]) -> None:
        if differences := [
            f"{name}={value or None}"
            for name, value in self.existing_settings.items()
            if value != settings.get(name)
        ]:
            raise UsageError(
                f"The capture in {self.path} was made with {', '.join(differences)}.",
                "Resume it with the same settings, or pass another directory as out.",
            )

    def _map_module_names(self, compiles: Sequence[CompileCommand]) -> dict[str, str]:
        """Map existing names to new ones. A source in a new directory can change the root."""
        names = {f"/{compile.full_name}": compile.name for compile in compiles}
        roots = [f"/{compiles[0].full_name}".removesuffix(compiles[0].name)]
        for old_name in list(self.existing_entries)[:1]:
            roots += [
                full_name.removesuffix(old_name)
                for full_name in names
                if full_name.endswith(f"/{old_name}")
            ]
        for root in roots:
            if all(root + old_name in names for old_name in self.existing_entries):
                return {old_name: names[root + old_name] for old_name in self.existing_entries}
        unknown_names = sorted(self.existing_entries.keys() - set(names.values()))
        raise UsageError(
            f"{self.path} contains logs of modules that this project lacks: "
            f"{format_list(unknown_names)}.",
            "Remove them, or pass another directory as out.",
        )

    def _rename_logs(self, new_names: Mapping[str, str], settings: dict[str, str]) -> None:
        with reserve_temporary_path(self.path / FILE_NAME) as drafts:
            entries = {}
            for old_name, new_name in new_names.items():
                view = open_view(get_log_path(self.path, old_name))
                modules = [replace(module, name=new_name) for module in view.metadata.modules]
                view, draft = view.with_metadata(modules=modules), get_log_path(drafts, new_name)
                entry = self._copy_log(self.existing_entries[old_name], view, draft)
                entries[new_name] = replace(entry, module=new_name)
            for old_name in new_names:
                _remove_log(get_log_path(self.path, old_name))
            with open_atomic_output(self.path / FILE_NAME) as file:
                file.writelines(Manifest(settings, list(entries), entries).to_lines())
            for new_name in entries:
                _move_log(get_log_path(drafts, new_name), get_log_path(self.path, new_name))
        self.existing_entries = entries

    def _copy_log(self, entry: ManifestEntry, view: View, draft: Path) -> ManifestEntry:
        """Save `view`, the log of `entry` with other metadata, to `draft`. Return its entry."""
        draft.parent.mkdir(parents=True, exist_ok=True)
        save_view(view, draft)
        is_intact = entry.log_digest == compute_file_digest(get_log_path(self.path, entry.module))
        return replace(entry, log_digest=compute_file_digest(draft) if is_intact else "")


def _remove_log(log_path: Path) -> None:
    remove_trail(log_path)
    log_path.unlink(missing_ok=True)


def _move_log(draft: Path, log_path: Path) -> None:
    log_path.parent.mkdir(parents=True, exist_ok=True)
    if get_trail_path(draft).exists():
        get_trail_path(draft).replace(get_trail_path(log_path))
    draft.replace(log_path)
