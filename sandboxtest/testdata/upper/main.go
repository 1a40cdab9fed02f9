// Upper prints a file in capitals, after the system that it was built for.
package main

import (
	"fmt"
	"log"
	"os"
	"runtime"
	"strings"
)

func main() {
	text, err := os.ReadFile(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(runtime.GOOS, strings.ToUpper(string(text)))
}
