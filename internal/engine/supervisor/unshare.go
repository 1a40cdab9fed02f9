//go:build linux

package supervisor

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// AppArmor decides what may be done in a new user namespace by the profile of the program that makes it. That would be
// the user's own program, which no profile of ours can name. So under AppArmor the agent makes the namespace.

// Role and UnshareRole are the agent's first argument for [Run] and for [Unshare].
const (
	Role        = "supervise"
	UnshareRole = "unshare"
)

// HasAppArmor reports whether the kernel enforces AppArmor.
var HasAppArmor = sync.OnceValue(func() bool {
	enabled, _ := os.ReadFile("/sys/module/apparmor/parameters/enabled") // a kernel may lack it
	return bytes.HasPrefix(enabled, []byte("Y"))
})

// startCommand starts p.cmd. Without root and under AppArmor it does so through [Unshare].
func (p *Process) startCommand(plan Plan) error {
	if plan.FirstID != 0 || !HasAppArmor() {
		return p.cmd.Start()
	}
	return startThroughAgent(p.cmd)
}

// startThroughAgent starts cmd as [Unshare], and then puts the supervisor in the place of that process.
func startThroughAgent(cmd *exec.Cmd) error {
	answers, answerFile, err := os.Pipe()
	if err != nil {
		return err
	}
	defer answers.Close()
	cmd.ExtraFiles = append(cmd.ExtraFiles, answerFile)
	answerFD := unix.Stderr + len(cmd.ExtraFiles)
	cmd.Args = []string{cmd.Args[0], UnshareRole, strconv.Itoa(answerFD)}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	err = cmd.Start()
	answerFile.Close()
	if err != nil {
		return err
	}
	answer, _ := io.ReadAll(answers) // a failure leaves no number
	pid, err := strconv.Atoi(string(answer))
	if err != nil {
		_ = cmd.Wait() // the answer says more than the status
		return errors.New(cmp.Or(string(answer), "the agent ended, or is of another release"))
	}
	if _, err := cmd.Process.Wait(); err != nil {
		return err
	}
	cmd.Process, err = os.FindProcess(pid)
	return err
}

// Unshare starts a supervisor in new namespaces, as a child of this process's parent. It writes that child's id, or
// else an error, to the descriptor answerFD, and passes on all lower ones.
func Unshare(answerFD string) error {
	last, err := strconv.Atoi(answerFD)
	if err != nil {
		return err
	}
	unix.CloseOnExec(last)
	answer := os.NewFile(uintptr(last), "answer")
	attr := &syscall.ProcAttr{Sys: namespaces(true)} // a descriptor that is not listed stays open
	attr.Files = []uintptr{0, 1, 2}
	attr.Sys.Cloneflags |= unix.CLONE_PARENT
	self, err := os.Executable() // the supervisor is known by this name
	if err != nil {
		return err
	}
	pid, err := syscall.ForkExec(self, []string{os.Args[0], Role}, attr)
	if err != nil {
		_, err = fmt.Fprint(answer, err)
		return err
	}
	_, err = fmt.Fprint(answer, pid)
	return err
}
