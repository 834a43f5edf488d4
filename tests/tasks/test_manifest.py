import pytest

from infra.errors import InputError, reason
from tasks.cohort.discovery import discover
from tasks.cohort.scans import redact
from tasks.cohort.volumes import read_magnitude


def exams_of(tmp_path, text):
    (tmp_path / "list.csv").write_text(text)
    return {exam.subject: exam for exam in discover(str(tmp_path / "list.csv")).exams}


@pytest.mark.parametrize(
    "text",
    [
        "subject,T1w,T2w\n01,a b.nii,scans/b.nii\n",
        '\ufeffOur study;;\r\n\r\nParticipant ID; T1 ;t2w;Notes\r\nsub-01;"a b.nii"; scans\\b.nii ;"x;y"\r\n;;\r\n',
        "T2w\tsubject\tsession\tT1w\nscans/b.nii\t01\tn/a\ta b.nii",
        'subject,T1w,T2w,notes\n# checked on Monday, twice, by hand, too\n01,a b.nii,scans/b.nii,"two,\nlines, 5"""\n',
        "fast,subject,T1w,T2w\n#N/A,01,a b.nii,scans/b.nii\n",
        "notes,subject,T1w,T2w\n#2 of the day,01,a b.nii,scans/b.nii\n",
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(place, text):
    (place / "list.csv").write(text.encode())
    (exam,) = discover((place / "list.csv").url).exams
    assert (exam.name, exam.problem, exam.doubts) == ("sub-01", "", [])
    assert {scan.suffix: scan.location for scan in exam.scans} == {
        "T1w": place / "a b.nii",
        "T2w": place / "scans/b.nii",
    }


def test_rows_that_collide_cost_that_subject_only(tmp_path):
    exams = exams_of(tmp_path, "subject,T2w\nP_1,a.nii\nP-1,b.nii\n../2,c.nii\n")
    assert {subject: "rows 2 and 3" in exam.problem for subject, exam in exams.items()} == {"P1": True, "2": False}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("#N/A,c.nii,d.nii", "spreadsheet error #N/A"),
        ("#N/A,#N/A,#N/A", "spreadsheet error #N/A"),
        ("02,c.nii,#REF!", "t2w cell holds the spreadsheet error #REF!"),
        ("#02,c.nii,d.nii", "starts with #"),
        (",c.nii,d.nii", "need a label"),
    ],
)
def test_a_row_that_cannot_be_used_fails_by_its_number(tmp_path, row, cause):
    exams = exams_of(tmp_path, f"subject,T1w,T2w\n01,a.nii,b.nii\n{row}\n03,e.nii,f.nii\n")
    assert [subject for subject, exam in exams.items() if not exam.problem] == ["01", "03"]
    assert "row 3" in exams["row3"].problem and cause in exams["row3"].problem


@pytest.mark.parametrize("rest", ["03,c.nii,\n", '03,c.nii,\n04,d.nii,"fine"\n', "03,c.nii,\n" * 20_000], ids=len)
def test_an_open_quote_does_not_swallow_the_rows_after_it(tmp_path, rest):
    with pytest.raises(InputError, match="row 3: a cell opens a quote"):
        exams_of(tmp_path, f'subject,T2w,notes\n01,a.nii,\n02,b.nii,"moved\n{rest}')


def test_a_file_named_twice_is_a_doubt_between_subjects_and_a_failure_within_a_row(tmp_path):
    rows = ["1,a,t1.nii,a.nii,m.nii", "1,b,t1.nii,b.nii,m.nii", "2,,c.nii,d.nii,m.nii", "3,,e.nii,./d.nii,m.nii"]
    exams = exams_of(tmp_path, "\n".join(["subject,session,T1w,T2w,mask", *rows, "4,,f.nii,f.nii,"]))
    assert exams["1"].doubts == [] and "one file in two columns" in exams["4"].problem
    assert exams["2"].doubts == ["the manifest gives the file of sub-2_T2w to sub-3 too"] and exams["3"].doubts


@pytest.mark.parametrize("name", ["Doe_Jane_19500101", "Doe  Jane (1950)"])
def test_the_names_of_a_manifests_files_stay_out_of_messages(tmp_path, name):
    (tmp_path / f"{name}.json").write_text("{")
    exam = exams_of(tmp_path, f"subject,session,fast\n07,2,{name}.nii.gz\n")["07"]
    (scan,) = exam.scans
    assert scan.public_name == "sub-07_ses-2_acq-fast_T2w"
    for read in (scan.metadata, lambda: read_magnitude(scan.location)):
        with pytest.raises(InputError, match="Jane") as caught:
            read()
        message = redact(f"{reason(caught.value)} ({scan.location.name})", exam.scans)
        assert message.startswith(scan.public_name) and "Jane" not in message
