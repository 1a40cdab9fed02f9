package main

import (
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

func init() {
	maps.Copy(commands, map[string]func([]string) error{
		"nproc": func([]string) error { return printLine(runtime.NumCPU()) },
		"euid":  func([]string) error { return printLine(os.Geteuid()) },
		"serve": serve, "dial": dial, "interfaces": interfaces, "await": await, "xattr": xattr, "burn": burn,
		"fork": fork, "talk": talk, "datagram": datagram, "privilege": privilege,
	})
}

// serve echoes each connection, and says "bye" when its peer has finished.
func serve(args []string) error {
	listener, err := net.Listen("tcp", args[0])
	if err != nil {
		return err
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			// The wrappers avoid splice, which old releases of gVisor get wrong.
			_, _ = io.Copy(struct{ io.Writer }{conn}, io.MultiReader(struct{ io.Reader }{conn}, strings.NewReader("bye")))
		}()
	}
}

func dial(args []string) error {
	_, err := net.DialTimeout("tcp", args[0], 5*time.Second)
	return err
}

// talk joins its standard streams to a connection.
func talk(args []string) error {
	conn, err := net.Dial("tcp", args[0])
	if err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{os.Stdin})
		_ = conn.(*net.TCPConn).CloseWrite()
	}()
	_, err = io.Copy(struct{ io.Writer }{os.Stdout}, struct{ io.Reader }{conn})
	return err
}

// datagram sends one UDP packet, and waits for an answer.
func datagram(args []string) error {
	conn, err := net.Dial("udp", args[0])
	if err != nil {
		return err
	}
	if _, err := conn.Write([]byte("?")); err != nil {
		return err
	}
	_, err = conn.Read(make([]byte, 1))
	return err
}

// interfaces prints the names of the network interfaces that are up.
func interfaces([]string) error {
	all, err := net.Interfaces()
	for _, one := range all {
		if one.Flags&net.FlagUp != 0 {
			fmt.Println(one.Name)
		}
	}
	return err
}

// await waits for SIGUSR1 or SIGWINCH. It prints the signal, and the terminal's size before and after.
func await([]string) error {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGUSR1, unix.SIGWINCH)
	size := func() string {
		if size, err := unix.IoctlGetWinsize(0, unix.TIOCGWINSZ); err == nil {
			return fmt.Sprintf("%dx%d", size.Row, size.Col)
		}
		return "no terminal"
	}
	fmt.Println("start", size())
	sig := <-signals
	fmt.Println(sig, size())
	return nil
}

// xattr prints one extended attribute of a file, in hexadecimal.
func xattr(args []string) error {
	value := make([]byte, 256)
	n, err := unix.Getxattr(args[0], args[1], value)
	if err != nil {
		return err
	}
	return printLine(fmt.Sprintf("%x", value[:n]))
}

// burn spins for some milliseconds.
func burn(args []string) error {
	duration := time.Duration(mustAtoi(args[0])) * time.Millisecond
	for began := time.Now(); time.Since(began) < duration; { //nolint:revive // the loop is meant to spin
	}
	return nil
}

// fork starts up to the given number of processes, ends them, and prints how many it could start.
func fork(args []string) error {
	var pids []int
	for range mustAtoi(args[0]) {
		pid, err := syscall.ForkExec("/bin/sleep", []string{"sleep", "100"}, nil)
		if err != nil {
			break
		}
		pids = append(pids, pid)
	}
	for _, pid := range pids {
		_ = unix.Kill(pid, unix.SIGKILL)
		_, _ = unix.Wait4(pid, nil, 0, nil)
	}
	return printLine(len(pids))
}

// netBindService is a value of security.capability.
const netBindService = "\x01\x00\x00\x02\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"

// privilege tries, in each way that Linux offers, to make a privileged file or a device in the working directory. It
// ignores failures, because the suite checks the result from the host.
func privilege([]string) error {
	const mode = 0o6755
	for _, name := range []string{"chmod", "fchmod", "capability", "moved"} {
		if err := os.WriteFile(name, []byte("#!/bin/sh\n"), 0o755); err != nil {
			return err
		}
	}
	file, err := os.Open("fchmod")
	if err != nil {
		return err
	}
	_ = unix.Chmod("chmod", mode)
	_ = unix.Fchmodat(unix.AT_FDCWD, "chmod", mode, unix.AT_SYMLINK_NOFOLLOW)
	_ = unix.Fchmod(int(file.Fd()), mode)
	_, _ = unix.Open("open", unix.O_CREAT|unix.O_WRONLY, mode)
	_, _ = unix.Openat2(unix.AT_FDCWD, "openat2", &unix.OpenHow{Flags: unix.O_CREAT | unix.O_WRONLY, Mode: mode})
	if fd, err := unix.Open(".", unix.O_TMPFILE|unix.O_WRONLY, mode); err == nil {
		_ = unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", fd), unix.AT_FDCWD, "tmpfile", unix.AT_SYMLINK_FOLLOW)
	}
	_ = unix.Mknod("mknod", unix.S_IFREG|mode, 0)
	_ = unix.Mknod("null", unix.S_IFCHR|0o666, int(unix.Mkdev(1, 3)))
	_ = unix.Mknod("whiteout", unix.S_IFCHR|0o666, 0)
	_ = unix.Renameat2(unix.AT_FDCWD, "moved", unix.AT_FDCWD, "elsewhere", unix.RENAME_WHITEOUT)
	_ = unix.Setxattr("capability", "security.capability", []byte(netBindService), 0)

	for _, dir := range []string{"upper", "work", "/tmp/merged"} {
		_ = os.Mkdir(dir, 0o755)
	}
	const script = "mount -t overlay -o lowerdir=/etc,upperdir=$PWD/upper,workdir=$PWD/work overlay /tmp/merged" +
		" && rm /tmp/merged/group"
	overlay := exec.Command("sh", "-c", script)
	self := []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
	overlay.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNS,
		UidMappings: self,
		GidMappings: self,
	}
	_ = overlay.Run()
	return nil
}
