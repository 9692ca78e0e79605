"""Read which archs a wheel, library, fatbin, cubin or PTX file holds. It reads headers alone."""

import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from msgspec import Struct

from met.cuda.archs import Image
from met.errors import MetError
from met.files import refuse_lfs_pointer, too_large, unreadable, wrong_file
from met.progress import Progress, silent

SUFFIXES = (".whl", ".zip", ".so", ".o", ".a", ".dll", ".pyd", ".fatbin", ".cubin", ".ptx")
MAX_EXPANDED_BYTES = 16 << 30
MAX_IMAGES = 200_000  # in one file, or in all the files of an archive
_MAX_READ_BYTES = 16 << 20  # of one header or table
_STEP_BYTES = 1 << 20

_ELF, _FATBIN, _ZIP = b"\x7fELF", b"\x50\xed\x55\xba", b"PK\x03\x04"
_UNREAD = {b"!<ar": "a static library", b"MZ\x90\0": "a Windows library"}
_FATBIN_HEADER = struct.Struct("<2xHQ")  # after the magic: header bytes, bytes of its images
_IMAGE_HEADER = struct.Struct("<H2xIQ12xI8xQ")  # kind, header bytes, code bytes, arch, flags
_PTX, _CUBIN = 1, 2
_ARCH_SPECIFIC, _FAMILY_SPECIFIC = 1 << 20, 1 << 21
# In a cubin's ELF header, the flag of an `a` target before ABI version 8, and from it on.
_OLD_ACCELERATED, _ACCELERATED = 0x800, 0x8
_ACCELERATOR_TARGET = b"\x02\x09\x01\x00"  # CUDA 13 says it in this record of .nv.compat instead

Module = frozenset[Image]  # The driver loads one image of each module.


class Binary(Struct, frozen=True):
    name: str
    modules: list[Module]
    unread: str = ""  # what it is or holds, if we cannot read that


class _CorruptError(Exception):
    """The argument says what is wrong."""


def is_binary(path: Path) -> bool:
    """Go by the suffix, and else by the first bytes, since a library may end in a version."""
    try:
        with path.open("rb") as stream:
            return path.suffix.lower() in SUFFIXES or stream.read(4) in (_ELF, _FATBIN, _ZIP)
    except OSError as error:
        raise unreadable(path, error) from None


def read_binaries(path: Path, progress: Progress = silent) -> list[Binary]:
    """The file itself, or each file of an archive that holds GPU code."""
    reader = _Reader(path.as_posix())
    try:
        with path.open("rb") as stream:
            if stream.read(4) == _ZIP or path.suffix.lower() in (".whl", ".zip"):
                return list(reader.archive(stream, progress)) or [Binary(path.as_posix(), [])]
            return [reader.file(stream, path.stat().st_size)]
    # zipfile raises all of these for one kind of damage or another.
    except (
        *(_CorruptError, zipfile.BadZipFile, zlib.error, EOFError, OSError),
        *(ValueError, RuntimeError, OverflowError, struct.error),
    ) as error:
        cause = f"is truncated or corrupt ({str(error)[:200] or 'it ends early'})"
        raise MetError(cause, file=reader.name, fix="download or build it again") from None


class _Reader:
    def __init__(self, name: str) -> None:
        self.name = name  # of the file being read, within its archive if it has one
        self.images_left = MAX_IMAGES

    def archive(self, stream: IO[bytes], progress: Progress) -> Iterator[Binary]:
        outer = self.name
        refuse_lfs_pointer(_read_at(stream, 0, 64, whole=False), outer)
        with zipfile.ZipFile(stream) as archive:
            members = sorted(archive.infolist(), key=lambda member: member.filename)
            total_bytes, done_bytes = sum(member.file_size for member in members), 0
            if total_bytes > MAX_EXPANDED_BYTES:
                raise too_large(f"{outer}, once expanded", MAX_EXPANDED_BYTES)
            for member in members:
                progress(done_bytes, total_bytes)
                done_bytes += member.file_size
                self.name = f"{outer}/{member.filename}"
                # zipfile expands the other methods with no bound on memory, and no wheel uses them.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise _CorruptError("its compression is not one that wheels use")
                with archive.open(member) as inner:
                    named = member.filename.lower().endswith((".cubin", ".fatbin", ".ptx"))
                    if not member.file_size or not (
                        named or inner.read(4) in (_ELF, _FATBIN, *_UNREAD)
                    ):
                        continue
                    binary = self.file(inner, member.file_size)
                    _read_at(inner, member.file_size, 0)  # At the end, zipfile tests the checksum.
                if binary.modules or binary.unread:
                    yield binary

    def file(self, stream: IO[bytes], size: int) -> Binary:
        self.stream, self.size = stream, size
        head = _read_at(stream, 0, 1 << 16, whole=False)
        refuse_lfs_pointer(head, self.name)
        if head.startswith(_ELF):
            return self.elf()
        if head.startswith(_FATBIN):
            return Binary(self.name, list(self.fatbins(0, size)))
        if head[:4] in _UNREAD:
            return Binary(self.name, [], _UNREAD[head[:4]])
        if not self.name.lower().endswith(".ptx"):
            raise _CorruptError("it does not begin as a library, a fatbin or a cubin does")
        # The line is ASCII, so with no zero bytes it reads the same in every encoding.
        text = re.sub(r"//.*|/\*(?s:.*?)(?:\*/|\Z)", "", head.replace(b"\0", b"").decode("latin-1"))
        if not (
            target := re.search(r"\.target\s[^\n]{0,80}?\b(?:sm|compute)_(\d{2,3}[af]?)\b", text)
        ):
            raise _CorruptError("it has no .target line")
        return Binary(self.name, [frozenset({Image(f"sm_{target[1]}", is_ptx=True)})])

    def read(self, offset: int, length: int) -> bytes:
        if offset + length > self.size or length > _MAX_READ_BYTES:
            raise _CorruptError(f"a header points to byte {offset + length:,} of {self.size:,}")
        return _read_at(self.stream, offset, length)

    def elf(self) -> Binary:
        # ELFFile would seek back and forth, and each step back expands a wheel's member anew.
        from elftools.elf.structs import ELFStructs

        ident = self.read(0, 16)
        if ident[4] not in (1, 2) or ident[5] not in (1, 2):
            raise _CorruptError("its ELF header is malformed")
        structs: Any = ELFStructs(little_endian=ident[5] == 1, elfclass=32 * ident[4])
        structs.create_basic_structs()
        structs.create_advanced_structs()
        header = structs.Elf_Ehdr.parse(self.read(0, structs.Elf_Ehdr.sizeof()))
        if not header.e_shoff or not header.e_shnum:
            return Binary(self.name, [], "an ELF file with no plain table of sections")
        step = structs.Elf_Shdr.sizeof()
        if header.e_shentsize != step or header.e_shstrndx >= header.e_shnum:
            raise _CorruptError("its ELF header is malformed")
        table = self.read(header.e_shoff, step * header.e_shnum)
        entries = [
            structs.Elf_Shdr.parse(table[at : at + step]) for at in range(0, len(table), step)
        ]
        names = self.read(entries[header.e_shstrndx].sh_offset, entries[header.e_shstrndx].sh_size)
        sections = {
            names[entry.sh_name : entry.sh_name + 32].partition(b"\0")[0]: (
                entry.sh_offset,
                entry.sh_size,
            )
            for entry in entries
            if entry.sh_type != "SHT_NOBITS"
        }
        if header.e_machine == "EM_CUDA":
            arch = self.cubin_arch(ident[8], header.e_flags, sections)
            return Binary(self.name, [frozenset({Image(arch)})])
        if b".hip_fatbin" in sections or header.e_machine == "EM_AMDGPU":
            return Binary(self.name, [], "AMD code")
        span = sections.get(b".nv_fatbin") or sections.get(b"__nv_relfatbin") or (0, 0)
        return Binary(self.name, list(self.fatbins(span[0], span[0] + span[1])))

    def cubin_arch(self, abi: int, flags: int, sections: dict[bytes, tuple[int, int]]) -> str:
        if abi < 8:
            return f"sm_{flags & 0xFF}{'a' if flags & _OLD_ACCELERATED else ''}"
        arch = f"sm_{flags >> 8 & 0xFF}"
        options, records = (
            self.read(*sections.get(name, (0, 0))) for name in (b".note.nv.tkinfo", b".nv.compat")
        )
        if flags & _ACCELERATED or _ACCELERATOR_TARGET in re.findall(b"(?s)....", records):
            return f"{arch}a"
        return f"{arch}f" if f"-arch {arch}f".encode() in options else arch

    def fatbins(self, at: int, end: int) -> Iterator[Module]:
        """Read the fatbins that lie end to end, one for each source file, with zeros between."""
        while at < end:
            self.count()
            magic = self.read(at, min(len(_FATBIN), end - at))
            if not any(magic):
                at += len(magic)
                continue
            header_bytes, body_bytes = _FATBIN_HEADER.unpack(self.read(at + 4, _FATBIN_HEADER.size))
            at, stop = at + header_bytes, at + header_bytes + body_bytes
            if magic != _FATBIN or header_bytes < _FATBIN_HEADER.size or stop > end:
                raise _CorruptError("a fatbin is cut short, or its header is malformed")
            images = set()
            while at < stop:
                self.count()
                kind, header_bytes, code_bytes, number, flags = _IMAGE_HEADER.unpack(
                    self.read(at, _IMAGE_HEADER.size)
                )
                at += header_bytes + code_bytes
                if header_bytes < _IMAGE_HEADER.size or at > stop or number > 999:
                    raise _CorruptError("an image in a fatbin is cut short or malformed")
                suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
                if kind in (_PTX, _CUBIN):  # the other kinds are for the linker
                    images.add(Image(f"sm_{number}{suffix}", kind == _PTX))
            if images:
                yield frozenset(images)

    def count(self) -> None:
        self.images_left -= 1
        if self.images_left < 0:
            cause = f"holds more than the limit of {MAX_IMAGES:,} images"
            raise wrong_file(cause).at(file=self.name)


def _read_at(stream: IO[bytes], offset: int, length: int, *, whole: bool = True) -> bytes:
    if isinstance(stream, zipfile.ZipExtFile):
        # Its own seek takes large steps, and may skip the checksum.
        if offset < stream.tell():
            stream.seek(0)
        while (ahead := offset - stream.tell()) and stream.read(min(ahead, _STEP_BYTES)):
            pass
    else:
        stream.seek(offset)
    data = stream.read(length)
    if whole and len(data) < length:
        raise _CorruptError("it ends early")
    return data
