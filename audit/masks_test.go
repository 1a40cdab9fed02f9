package audit

import (
	"encoding/base64"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func process(args ...string) Record { return Record{Action: Action{Kind: Process, Args: args}} }

// written appends a record, and returns it as the log holds it.
func (f fixture) written(l *openLog, r Record) Record {
	f.append(l, r)
	_, records := f.read(l.id)
	return records[len(records)-1]
}

func TestAVariablesSecretIsMaskedWhereverItAppears(t *testing.T) {
	f := newFixture(t, Options{})
	l := f.create("a")
	l.HideSandboxEnv(map[string]string{"API_TOKEN": "dummy-91b7c2e6", "PASSWORD": "root", "MODE": "plain-value"})
	for i := range maxHidden + 1 {
		l.HideCommandEnv(map[string]string{"TOKEN": fmt.Sprint("dummy-of-a-command-", i)})
	}
	basic := base64.StdEncoding.EncodeToString([]byte("me:dummy-91b7c2e6"))
	args := f.written(l, process("x-dummy-91b7c2e6-y", "dummy-of-a-command-1024", "plain-value",
		"/root", "chroot", basic)).Args
	assert.Equal(t, []string{"x-[secret]-y", "[secret]", "plain-value", "/[secret]", "chroot"}, args[:5])
	assert.Contains(t, args[5], mask)
	assert.Equal(t, "[secret].a.test", f.written(l, connection("dummy-91b7c2e6.a.test", Allowed)).Host)

	next := f.create("b")
	next.HideGuessed(l.Guessed())
	assert.Equal(t, []string{mask, mask}, f.written(next, process("dummy-91b7c2e6", "dummy-of-a-command-1024")).Args)
}

func TestOnlyACallersArgumentsTeachTheLog(t *testing.T) {
	f := newFixture(t, Options{})
	l := f.create("a")
	f.append(l, command("sh", "-c", "API_TOKEN=dummy-value; tool $API_TOKEN"))
	assert.Equal(t, []string{"env", "API_TOKEN=[secret]"}, f.written(l, process("env", "API_TOKEN=by-the-guest")).Args)
	assert.Equal(t, []string{mask, "by-the-guest"}, f.written(l, process("dummy-value", "by-the-guest")).Args)
	assert.NotContains(t, string(f.raw("a")), "dummy-value")
}

func TestAVariableCannotHideWhatWasDone(t *testing.T) {
	f := newFixture(t, Options{})
	l := f.create("a")
	l.HideCommandEnv(map[string]string{"A_TOKEN": "far-away.test", "B_TOKEN": "rollback"})
	assert.Equal(t, "far-away.test", f.written(l, connection("far-away.test", Allowed)).Host)
	assert.Equal(t, mask, f.written(l, connection("far-away.test", Denied)).Host)
	assert.Equal(t, "rollback", f.written(l, Record{Action: Action{Kind: Snapshot, Op: "rollback"}}).Op)
}
