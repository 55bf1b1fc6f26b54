"""The kernel's source, in Triton. `tables.py` describes what it reads."""

import triton.language as tl

SIGNATURE = {
    "tables": "*i64",
    "row_count": "i32",
    "piece_count": "i32",
    "tile_count": "i32",
    "base": "i64",
    "to_chunks": "i32",
}


def copy_pages(
    tables: tl.tensor,
    row_count: tl.tensor,
    piece_count: tl.tensor,
    tile_count: tl.tensor,
    base: tl.tensor,
    to_chunks: tl.tensor,
    WORD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copy every row of every piece, in tiles of `TILE` words of `WORD` bytes. The programs take tiles in turns.

    The pieces' addresses count from `base`.
    """
    pieces = tables + row_count * 8
    page_numbers = pieces + piece_count * 7
    for task in range(tl.program_id(0), piece_count.to(tl.int64) * row_count * tile_count, tl.num_programs(0)):
        row = tables + task // tile_count % row_count * 8
        pool, page_stride, before, size = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
        offset, length, run, run_stride = tl.load(row + 4), tl.load(row + 5), tl.load(row + 6), tl.load(row + 7)
        piece = pieces + task // tile_count // row_count * 7
        chunk, chunk_pages, low, high = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2), tl.load(piece + 3)
        first_slot, page_count, pages = tl.load(piece + 4), tl.load(piece + 5), page_numbers + tl.load(piece + 6)

        start = task % tile_count * TILE
        row_words, run_words = length // WORD, run // WORD
        first_page = start // row_words
        first_byte = chunk_pages * before + first_slot * size + offset
        if (first_page < page_count) & (first_byte < high) & (low < first_byte + page_count * size):
            # Each word has divisions of its own, which are several times as fast in 32 bits.
            at = (start % row_words + tl.arange(0, TILE)[:, None]).to(tl.uint32)
            page, word = first_page + at // row_words.to(tl.uint32), at % row_words.to(tl.uint32)
            line, column = word // run_words.to(tl.uint32), word % run_words.to(tl.uint32)

            byte = first_byte + page * size + word.to(tl.int64) * WORD
            wanted = (page < page_count) & (low <= byte) & (byte < high)
            in_chunk = base + chunk + byte
            in_pool = pool + tl.load(pages + page, wanted, 0) * page_stride
            in_pool += line * run_stride + column.to(tl.int64) * WORD

            source, target = tl.where(to_chunks != 0, in_pool, in_chunk), tl.where(to_chunks != 0, in_chunk, in_pool)
            if WORD == 16:  # Triton has no type that wide, but joins two aligned halves into one access.
                halves = tl.arange(0, 2)[None, :]
                source = tl.multiple_of(source.to(tl.pointer_type(tl.int64)), [16, 16]) + halves
                target = tl.multiple_of(target.to(tl.pointer_type(tl.int64)), [16, 16]) + halves
            else:
                source, target = source.to(tl.pointer_type(tl.int8)), target.to(tl.pointer_type(tl.int8))
            tl.store(target, tl.load(source, wanted), wanted)
