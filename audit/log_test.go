package audit

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestConcurrentAppendsAreEachDurable(t *testing.T) {
	f := newFixture(t, Options{})
	l := f.create("a")
	var appends sync.WaitGroup
	for i := range 100 {
		appends.Go(func() {
			seq, err := l.Append(command(fmt.Sprint("n", i)))
			assert.NoError(t, err)
			assert.Regexp(t, fmt.Sprintf(`(?s)"seq":%d,[^\n]*"n%d".*\{"seal":`, seq, i), string(f.raw("a")))
		})
	}
	appends.Wait()
	report, records := f.read("a")
	assert.Len(t, records, 100)
	assert.False(t, report.Ended)

	require.NoError(t, l.Close("closed"))
	report, _ = f.read("a")
	assert.True(t, report.Ended)
	assert.Equal(t, f.raw("a"), f.export("a"), "a closed log is a bundle as it is")
	_, err := l.Append(command("late"))
	assert.ErrorIs(t, err, os.ErrClosed)
}

func TestASecondWriterIsRefused(t *testing.T) {
	f := newFixture(t, Options{})
	l := f.create("a")
	f.commands(l, 1)
	other := openFixture(t, f.dir, Options{})
	_, err := other.Resume(t.Context(), "a")
	require.ErrorIs(t, err, ErrInUse)
	_, err = other.Create("a")
	require.ErrorIs(t, err, ErrInUse)
	require.NoError(t, other.Recover(t.Context(), "a"))
	report, _ := other.read("a")
	assert.Zero(t, report.Gaps)

	require.NoError(t, l.Close("paused"))
	_, err = other.Create("a")
	require.ErrorIs(t, err, os.ErrExist)
	other.commands(other.resumed("a"), 1)
	_, records := other.read("a")
	assert.Equal(t, []Kind{Command, End, Command}, kinds(records))
}

func TestANoteReachesTheDiskByItself(t *testing.T) {
	f := newFixture(t, Options{})
	_, err := f.create("a").Note(Record{Action: Action{Kind: Process, Path: "/bin/noted"}})
	require.NoError(t, err)
	assert.Eventually(t, func() bool { return bytes.Contains(f.raw("a"), []byte("/bin/noted")) }, time.Minute,
		time.Millisecond)
}

// A faultyFile writes half of what it is given and fails, so many times.
type faultyFile struct {
	logFile
	writes, syncs int
}

func (f *faultyFile) WriteAt(p []byte, offset int64) (int, error) {
	f.writes--
	if f.writes < 0 {
		return f.logFile.WriteAt(p, offset)
	}
	n, _ := f.logFile.WriteAt(p[:len(p)/2], offset)
	return n, syscall.ENOSPC
}

func (f *faultyFile) Sync() error {
	f.syncs--
	if f.syncs < 0 {
		return f.logFile.Sync()
	}
	return syscall.EIO
}

func TestAFailedWriteLeavesAGap(t *testing.T) {
	for name, c := range map[string]struct {
		fault faultyFile
		op    string
	}{
		"one write": {faultyFile{writes: 1}, Failure}, "one sync": {faultyFile{syncs: 1}, Failure},
		"every write": {faultyFile{writes: 99}, Crash},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, Options{})
			l := f.create("a")
			f.commands(l, 2)
			c.fault.logFile, l.writer.file = l.writer.file, &c.fault
			_, failure := l.Append(command("refused"))
			require.Error(t, failure)
			<-l.Failed()
			_, err := l.Append(command("afterwards"))
			require.Equal(t, failure, err)
			assert.Equal(t, c.op == Failure, l.Close("stopped") == nil)

			report, records := f.read("a")
			assert.EqualValues(t, 1, report.Gaps)
			gap := records[len(records)-2]
			assert.Equal(t, c.op, gap.Op)
			if c.op == Failure {
				assert.EqualValues(t, 2, gap.Of)
				assert.Equal(t, failure.Error(), gap.Reason)
			}
			assert.NotContains(t, string(f.export("a")), "afterwards")
		})
	}
}

func TestRepeatedDenialsCoalesce(t *testing.T) {
	f := newFixture(t, Options{Quota: minQuota})
	l := f.create("a")
	for range 10_000 {
		f.append(l, connection("a.test", Denied), connection("b.test", Denied))
	}
	require.NoError(t, l.Close("closed"))
	report, records := f.read("a")
	assert.EqualValues(t, 20_000, report.Denials)
	require.Equal(t, []Kind{Connection, Connection, Repeat, Repeat, End}, kinds(records))
	assert.Equal(t, [2]int64{2, 9999}, [2]int64{records[3].Of, records[3].Count})
}

func TestNoDenialIsLostWhenTheyAreMany(t *testing.T) {
	f := newFixture(t, Options{})
	l := f.create("a")
	const hosts = 2*maxDenials + 5
	for i := range 3 * hosts {
		_, err := l.Note(connection(fmt.Sprint(i/3, ".test"), Denied))
		require.NoError(t, err)
	}
	assert.LessOrEqual(t, len(l.denials), maxDenials)
	report, _ := f.read("a")
	assert.EqualValues(t, 3*hosts, report.Denials)
}

func TestTheQuotaStopsOneRunOfOneLog(t *testing.T) {
	f := newFixture(t, Options{Quota: 2 * minQuota})
	flooded, neighbour := f.create("a"), f.create("b")
	var err error
	for i := 0; err == nil; i++ {
		_, err = flooded.Append(connection(fmt.Sprint(i, ".test"), Denied))
	}
	require.ErrorIs(t, err, ErrQuota)
	assert.LessOrEqual(t, len(f.raw("a")), 2*minQuota+300)
	f.commands(neighbour, 3)
	require.NoError(t, flooded.Close("stopped"))
	f.commands(f.resumed("a"), 3)
	report, _ := f.read("a")
	assert.Equal(t, [2]int64{1, 0}, [2]int64{report.Gaps, report.Crashes})
}

func TestARecordHoldsNoHiddenValue(t *testing.T) {
	const secret = "Dummy/Secret+0123456789"
	f := newFixture(t, Options{})
	l := f.create("a")
	l.Hide(secret)
	l.Hide("Secret+01")
	args := []string{
		"a" + secret + secret + "b", "Dummy%2FSecret%2B0123456789",
		strings.Repeat("x", maxLists-100) + strings.Repeat(secret, 9),
	}
	for _, before := range []string{"", "u", "u:"} {
		args = append([]string{base64.StdEncoding.EncodeToString([]byte(before + secret))}, args...)
	}
	r := command(args...)
	r.Host = strings.ToLower(secret)
	r.Reason = secret
	r.Outcome.Error = secret
	r.Run.Labels = []string{secret}
	r.Rules.Allow = []string{secret}
	f.append(l, r)
	require.NoError(t, l.Close(secret))

	assert.NotRegexp(t, `(?i)dummy|345678`, string(f.export("a")))
	_, records := f.read("a")
	for _, encoded := range records[0].Args[:3] {
		assert.Contains(t, encoded, mask)
	}
	assert.Equal(t, "a[secret]b", records[0].Args[3])
	assert.Equal(t, "a"+secret+secret+"b", args[3], "the caller's own list is left alone")
}

func TestTextIsKeptAsBytesUpToALimit(t *testing.T) {
	f := newFixture(t, Options{})
	l := f.create("a")
	long := command(strings.Repeat("\x01", 3<<20), "second")
	long.Dir = strings.Repeat("d", maxText+7)
	f.append(l, command("caf\xe9", "\ufffd", "é\n\"\\"), long, command(make([]string, 1<<20)...))
	_, records := f.read("a")
	assert.Equal(t, []string{"caf\ufffde9", "\ufffdef\ufffdbf\ufffdbd", "é\n\"\\"}, records[0].Args)
	assert.Equal(t, []string{strings.Repeat("\x01", maxLists)}, records[1].Args)
	assert.Equal(t, 3<<20-maxLists+len("second ")+7, records[1].Clipped)
	assert.Len(t, records[2].Args, maxLists)
}

func TestMovingAndDiscarding(t *testing.T) {
	f := newFixture(t, Options{})
	tenant := fixture{t, keeper{f.Sub("Tenant")}}
	moved, unused, used := f.create("a"), f.create("b"), f.create("c")
	f.commands(moved, 1)
	require.NoError(t, moved.MoveTo(tenant.Store))
	f.commands(moved, 1)
	_, records := tenant.read("a")
	assert.Len(t, records, 2)
	for _, id := range []string{"a", "../in-!tenant/a", ""} {
		require.ErrorIs(t, f.Export(t.Context(), id, new(bytes.Buffer)), ErrNotFound)
	}
	_, err := tenant.Resume(t.Context(), "a")
	require.ErrorIs(t, err, ErrInUse)

	f.append(unused, Record{Action: Action{Kind: Start}})
	f.commands(used, 1)
	require.NoError(t, errors.Join(unused.Discard("retired"), used.Discard("retired")))
	list, err := f.List(t.Context())
	require.NoError(t, err)
	require.Len(t, list, 1)
	assert.Equal(t, "c", list[0].ID)
}

func TestRetention(t *testing.T) {
	f := newFixture(t, Options{Retention: time.Hour})
	for _, id := range []string{"old", "kept", "open", "new"} {
		l := f.create(id)
		f.commands(l, 1)
		if id != "open" {
			require.NoError(t, l.Close("closed"))
		}
		if id != "new" {
			require.NoError(t, os.Chtimes(f.path(id), time.Time{}, time.Now().Add(-2*time.Hour)))
		}
	}
	deleted, err := f.Collect(t.Context(), map[string]bool{"kept": true})
	require.NoError(t, err)
	assert.Equal(t, []string{"old"}, deleted)
	assert.NoFileExists(t, f.path("old"))
}
