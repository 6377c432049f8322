"""The conventional headers and names by which the readers recognise genes, samples and annotations."""

import re
from collections.abc import Sequence

# The header patterns match a header after `normalize_header`.
_ID = r"(ids?|names?|symbols?|accession|number|no)"
GENE_HEADER = re.compile(
    r"(ensembl|entrez|ncbi|hgnc|hugo|mgi|external|official)?"
    r"(genes?|probes?|probeset|features?|transcripts?|proteins?|snps?|variants?|markers?|locus|locustag|orf"
    r"|otus?|asvs?|taxon|taxa|peaks?|cpgs?|mirnas?|metabolites?|compounds?|ensembl|entrez|hgnc|hugo|refseq"
    rf"|uniprot|target|tracking|variables?|var|symbols?)(stable|short)?{_ID}?|idref|rsid|[pg]id"
)
SAMPLE_HEADER = re.compile(
    r"(samples?|cells?|(cell)?barcodes?|cellline|patients?|subjects?|individuals?|donor|participant"
    rf"|specimen){_ID}?|(model|depmap|obs|case|run|library|mouse|animal|strain)(ids?|names?)|iid"
)
INDEX_HEADER = re.compile(r"|index|level\d|unnamed\d+|row(number|names?)?")
_GENE_PROPERTY = re.compile(
    r"(gene|transcript|tx|exon|effective|eff|chrom)?"
    r"(chr|chrom|chromosome|seqnames?|contig|start|end|stop|strand|length|width|pos|position|biotype|type"
    r"|description|desc|title|gccontent|band|cytoband|ref|alt|alleles?|gweight)(name|position|bp)?"
)
_STATISTIC_HEADER = re.compile(
    r"basemean|(log2?)?(fc|foldchange)|lfcse|stat|(adj)?[pq]val(ue)?|padj|fdr|aveexpr|logcpm"
    r"|(row)?(mean|median|average|stdev|variance|sum|total)|gc(percent|pct)|tss|molweight(kda)?|score"
)
_GENERIC_NAME_HEADER = re.compile(r"ids?|names?|index|rownames?|identifier|accession|unnamed\d+")
_GENE_ANNOTATION_HEADER = re.compile(
    "|".join(part.pattern for part in (GENE_HEADER, _GENERIC_NAME_HEADER, _GENE_PROPERTY, _STATISTIC_HEADER))
)
_SEPARATORS = re.compile(r"[\W_]")
_ID_SUFFIX = re.compile(r"(?:[\W_](?i:id|name|symbol)|[a-z](?:ID|Id|Name|Symbol))s?$")

_QUANTITY = (
    r"(?:(?:raw|norm|normali[sz]ed|expected|est|read|unique|razor \+ unique|lfq|reporter|ms/ms|spectral|total"
    r"|sequence|effective|eff|avg|detection|max ?lfq)[ ._]?)*"
    r"(?:abundances?|counts?|length|[tc]pm|[fr]pkm|intensity|ibaq|peptides|coverage|numreads|signal"
    r"|p[ ._-]?val(?:ue)?)"
)
_QUANTITY_PREFIX = re.compile(rf"({_QUANTITY}(?:[ ._:|-]+|$))(.*)", re.IGNORECASE | re.DOTALL)
_QUANTITY_SUFFIX = re.compile(rf"(.*?)([ ._:|-]{_QUANTITY})", re.IGNORECASE | re.DOTALL)
_QUANTITY_WORD = re.compile(
    r"abundance|count|length|pm|pkm|intensity|ibaq|peptides|coverage|reads|signal|val"
)

_SAMPLE_NAME = re.compile(
    r"(.*[_:-])?[ACGT]{12,}([-_.]\w+)?|(GSM|[SED]RR|SAMN|SIDM)\d+.*|(TCGA|GTEX|TARGET|ACH)[-.].+|.+\.bam"
    r"|(?i:sample|patient|subject|cell|donor|individual)[-_. ]?\d+"
)
_GENE_NAME = re.compile(
    r".*ENS[A-Z]*[GT]\d{6,}.*|FBgn\d+|WBGene\d+|AT\dG\d{5}|Y[A-P][LR]\d{3}[WC]|.+_at|ILMN_\d+|rs\d+|cg\d{8}"
    r"|(?i:gene|otu|asv)[-_. ]?\d+|[A-Z][\w.-]*( \(\d{3,}\)|\|\d{3,}|\.\.\d{3,}\.)"
)
# The captured text is one well-known gene or gene family.
_COMMON_GENE = re.compile(
    r"(?:(ACTB|GAPDH|B2M|MALAT1|TP53|MYC|EEF1A1|PGK1|EGFR|KRAS|PTEN|BRCA[12]|A1BG|A2M|TSPAN6|DPM1|XKR4)"
    r"|(RPLP?|RPS|ZNF|ZFP|SLC|TMEM|LINC|ABC[A-G])\d[A-Z\d]*)(?:$| ?[|(])"
)


def normalize_header(header: str) -> str:
    """Return a header in lower case, without whitespace and punctuation."""
    return _SEPARATORS.sub("", header.lower())


def is_name_header(header: str) -> bool:
    """Return whether a header marks a column of row names."""
    patterns, normalized = (GENE_HEADER, SAMPLE_HEADER, _GENERIC_NAME_HEADER), normalize_header(header)
    return any(pattern.fullmatch(normalized) for pattern in patterns) or bool(_ID_SUFFIX.search(header))


def is_gene_property_header(header: str) -> bool:
    """Return whether a header marks a coordinate, a length or a description of genes."""
    return bool(_GENE_PROPERTY.fullmatch(normalize_header(header)))


def is_gene_annotation_header(header: str) -> bool:
    """Return whether a header marks a name, a property or a statistic of genes, as opposed to a sample."""
    return bool(_GENE_ANNOTATION_HEADER.fullmatch(normalize_header(header)) or _ID_SUFFIX.search(header))


def split_quantity(header: str) -> tuple[str, str]:
    """Split a header such as "counts.S1" into the pattern "counts.*" and the sample name "S1"."""
    if len(header) < 200 and _QUANTITY_WORD.search(header.lower()):
        if match := _QUANTITY_PREFIX.fullmatch(header):
            return (f"{match[1]}*", match[2]) if match[2] else (header, header)
        if match := _QUANTITY_SUFFIX.fullmatch(header):
            return f"*{match[2]}", match[1]
    return "", header


def are_sample_names(names: Sequence[str]) -> bool:
    """Return whether most names are barcodes, accessions or numbered samples."""
    return _match_majority(_SAMPLE_NAME, names)


def are_gene_names(names: Sequence[str]) -> bool:
    """Return whether most names are gene ids, or some are well-known symbols."""
    if _match_majority(_GENE_NAME, names):
        return True
    # One symbol is not enough, because samples are named after the gene that was knocked out.
    matches = (_COMMON_GENE.match(name.upper()) for name in names)
    return len({match[1] or match[2] for match in matches if match}) >= 2


def _match_majority(pattern: re.Pattern[str], names: Sequence[str]) -> bool:
    names = names[:: max(len(names) // 200, 1)]
    return 2 * sum(bool(pattern.fullmatch(name)) for name in names) > len(names)
