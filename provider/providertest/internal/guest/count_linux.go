package main

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"strconv"
	"time"
)

func init() { commands["tell"], commands["keep"] = tell, keep }

// tell counts up. For each number it adds a byte to the file args[1], and then repeats the number to the address
// args[0] until that has acknowledged it.
func tell(args []string) error {
	file, err := os.Create(args[1])
	if err != nil {
		return err
	}
	var conn net.Conn
	for n := 1; ; n++ {
		if _, err := file.WriteString("."); err != nil {
			return err
		}
		for !isAcknowledged(conn, n) {
			time.Sleep(10 * time.Millisecond)
			conn, _ = net.Dial("tcp", args[0]) // a failure shows at the next try
		}
	}
}

func isAcknowledged(conn net.Conn, n int) bool {
	if conn == nil {
		return false
	}
	fmt.Fprintln(conn, n)
	if _, err := conn.Read(make([]byte, 1)); err != nil {
		conn.Close()
		return false
	}
	return true
}

// keep is the other end of tell. It adds "." to its file for the next number, nothing for the last one again, and "!"
// for any other.
func keep(args []string) error {
	file, err := os.Create(args[1])
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", args[0])
	for last := 0; err == nil; {
		var conn net.Conn
		if conn, err = listener.Accept(); err != nil {
			break
		}
		for lines := bufio.NewScanner(conn); lines.Scan(); fmt.Fprint(conn, "k") {
			switch n, _ := strconv.Atoi(lines.Text()); n {
			case last:
			case last + 1:
				last = n
				_, err = file.WriteString(".")
			default:
				last = n
				_, err = file.WriteString("!")
			}
		}
		conn.Close()
	}
	return err
}
