# shellcheck shell=bash
echo copied >first
node -e 'require("fs").copyFileSync("first", "second")'
cat >Copy.java <<'JAVA'
import java.io.*;

public class Copy {
    public static void main(String[] arguments) throws Exception {
        var from = new FileInputStream("second").getChannel();
        from.transferTo(0, from.size(), new FileOutputStream("third").getChannel());
    }
}
JAVA
java Copy.java
cat third
