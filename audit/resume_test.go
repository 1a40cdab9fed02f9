package audit

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const writerVariable = "SANDBOX_TEST_AUDIT_WRITER"

func appendUntilKilled(dir string) {
	store, err := Open(dir, Options{Signer: testKey(1)})
	var l *openLog
	if err == nil {
		l, err = keeper{store}.Create("a")
	}
	for seq := int64(0); err == nil; {
		if seq, err = l.Append(command(strings.Repeat("x", 50_000))); err == nil {
			fmt.Println(seq)
		}
	}
	panic(err)
}

func TestAKilledWriterLosesNothingThatWasAcknowledged(t *testing.T) {
	f := newFixture(t, Options{})
	writer := exec.CommandContext(t.Context(), os.Args[0])
	writer.Env = append(os.Environ(), writerVariable+"="+f.dir)
	output, err := writer.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, writer.Start())
	acknowledged := 0
	for lines := bufio.NewScanner(output); lines.Scan(); {
		acknowledged++
		if acknowledged == 20 {
			_, err := f.Resume(t.Context(), "a")
			assert.ErrorIs(t, err, ErrInUse)
			require.NoError(t, writer.Process.Kill())
		}
	}
	require.Error(t, writer.Wait())

	require.ErrorIs(t, verify(f.raw("a"), Trust{}), ErrTruncated)
	require.NoError(t, f.Recover(t.Context(), "a"))
	require.NoError(t, verify(f.raw("a"), Trust{}))
	report, records := f.read("a")
	assert.GreaterOrEqual(t, len(records)-2, max(acknowledged, 20))
	assert.EqualValues(t, 1, report.Crashes)
	assert.True(t, report.Ended)
}

// crashedLog returns the file of one whose writer has died, and where each of its writes ends.
func crashedLog(f fixture) (data []byte, ends []int) {
	l := f.create("a")
	for i := range 4 {
		f.append(l, command("first", fmt.Sprint(i)), command("second"))
		ends = append(ends, len(f.raw("a")))
	}
	f.crash(l)
	return f.raw("a"), ends
}

func TestACrashIsToldFromTampering(t *testing.T) {
	f, random := newFixture(t, Options{}), rand.New(rand.NewPCG(44, 44))
	data, ends := crashedLog(f)
	isCrash := func(left []byte, writes int) {
		f.overwrite("a", left)
		report, records := f.read("a")
		require.EqualValues(t, 1, report.Crashes)
		require.Len(t, records, 2*writes+2)
	}
	for _, cut := range slices.Concat([]int{0, 1, ends[1] - 1}, ends, random.Perm(len(data))[:60]) {
		writes, _ := slices.BinarySearch(ends, cut+1)
		isCrash(data[:cut], writes)
		isCrash(slices.Concat(data[:cut], make([]byte, 1+random.IntN(5000))), writes) // its size reached the disk first
	}
	for range 40 { // some of the last write's pages reached it, and others did not
		holed := bytes.Clone(data)
		from := ends[2] + random.IntN(len(data)-ends[2])
		clear(holed[from:min(len(data), from+1+random.IntN(200))])
		isCrash(holed, 3)
	}

	isTampering := func(changed []byte, what string) {
		f.overwrite("a", changed)
		require.ErrorIs(t, f.Export(t.Context(), "a", new(bytes.Buffer)), ErrTampered, what)
		_, err := f.Resume(t.Context(), "a")
		require.ErrorIs(t, err, ErrTampered, what)
		require.Equal(t, changed, f.raw("a"), "the evidence is left as it is")
	}
	for i := range len(data) - 1 { // without its last byte, the last write is unfinished
		changed := bytes.Clone(data)
		changed[i] ^= 1 << random.IntN(8)
		if changed[i] != 0 && i != len(`{"`+headerTag+`":`) { // another version is refused as that
			isTampering(changed, fmt.Sprint("byte ", i, " changed"))
		}
		changed[i] = 0
		if i < ends[1] {
			isTampering(changed, fmt.Sprint("a hole at ", i, ", which was on the disk"))
		}
	}
	lines := linesOf(data)
	for i := range len(lines) - 1 {
		isTampering(bytes.Join(slices.Concat(lines[:i], lines[i+1:]), nil), fmt.Sprint("line ", i, " dropped"))
	}
}

func TestAClosedLogThatWasChangedIsLeftAlone(t *testing.T) {
	f := newFixture(t, Options{})
	l := f.create("a")
	f.commands(l, 3)
	running := f.export("a")
	require.NoError(t, l.Close("paused"))
	changed := bytes.Replace(f.raw("a"), []byte("step"), []byte("evil"), 1)
	f.overwrite("a", changed)
	_, err := f.Resume(t.Context(), "a")
	require.ErrorIs(t, err, ErrTampered)
	require.ErrorIs(t, f.Export(t.Context(), "a", new(bytes.Buffer)), ErrTampered)
	assert.Equal(t, changed, f.raw("a"))

	f.overwrite("a", running)
	report, _ := f.read("a")
	assert.EqualValues(t, 1, report.Crashes, "an earlier export does not pass for the whole")
}

func TestAPowerCutWhileClosingIsACrash(t *testing.T) {
	f := newFixture(t, Options{})
	l := f.create("a")
	f.commands(l, 1)
	synced := len(f.raw("a"))
	_, err := l.Note(command(strings.Repeat("x", 9000)))
	require.NoError(t, errors.Join(err, l.Close("closed")))
	data := f.raw("a")
	if bytes.Count(data[synced:], []byte(`{"seal"`)) > 1 { // the note was written by itself
		synced = bytes.LastIndex(data, []byte(`{"seq"`))
	}
	clear(data[synced : synced+10])
	f.overwrite("a", data)
	report, _ := f.read("a")
	assert.EqualValues(t, 1, report.Crashes)
}

func TestALogUnderAnotherNameIsRefused(t *testing.T) {
	f := newFixture(t, Options{})
	l := f.create("a")
	f.commands(l, 1)
	require.NoError(t, l.Close("closed"))
	f.overwrite("b", f.raw("a"))
	_, err := f.Resume(t.Context(), "b")
	require.ErrorIs(t, err, ErrTampered)
	assert.ErrorIs(t, f.Export(t.Context(), "b", new(bytes.Buffer)), ErrTampered)
}
